package main

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// tables returns a Markdown table for each group of rows.
func tables(results []result) string {
	var b strings.Builder
	for i, r := range results {
		if i == 0 || r.group != results[i-1].group {
			fmt.Fprintf(&b, "\n### %s\n\n", r.group)
			b.WriteString("| Work | Size | Side | Median | Memory, MiB | Ratio | Must reach | Goal | Result |\n")
			b.WriteString("|---|---|---|---|---|---|---|---|---|\n")
		}
		for side := range r.sides {
			fmt.Fprintf(&b, "| %s |\n", strings.Join(r.cells(side), " | "))
		}
	}
	return b.String()
}

// cells returns one side's line. The first side's also speaks for the row.
func (r result) cells(side int) []string {
	ss := r.samples[side]
	figure := r.unit.format(ss.median())
	if len(ss) > 1 {
		figure += fmt.Sprintf(" ±%.0f%%", 100*ss.spread())
	}
	for i, n := range ss[0].Notes {
		figure += fmt.Sprintf("; %s %s", n.Name, n.Unit.format(ss.quantile(0.5, func(s sample) float64 { return s.Notes[i].Value })))
	}
	memory := fmt.Sprintf("%.0f (%.0f)",
		ss.quantile(1, func(s sample) float64 { return s.Memory.Private })/(1<<20),
		ss.quantile(1, func(s sample) float64 { return s.Memory.Total })/(1<<20))

	var work, size, ratio, must, goal, verdict string
	if side == 0 {
		size, verdict = sizeName(r.size), r.verdict()
		if r.size == r.sizes[0] {
			work = fmt.Sprintf("%s (`%s`)", r.title, r.name)
		}
		if r.bestPeer() != 0 {
			ratio = r.scoreText()
		}
		if r.judged() {
			must = r.formatScore(r.must)
		}
		if r.judged() && r.goal != 0 {
			goal = r.formatScore(r.goal)
		}
	}
	return []string{work, size, r.sides[side].name, figure, memory, ratio, must, goal, verdict}
}

// The chart's layout, in pixels. Its axis is logarithmic, from a tenth to a
// thousand times as good as the best peer.
const (
	chartWidth  = 900
	chartTop    = 56
	chartLine   = 40
	chartLeft   = 320
	chartDecade = 130
)

// chartX returns where a score lies. Better is to the right for times too.
func chartX(u unit, score float64) float64 {
	decades := math.Log10(score)
	if u.better(0, 1) {
		decades = -decades
	}
	return chartLeft + chartDecade*(1+min(max(decades, -1), 3))
}

// chart returns an SVG of the core rows, with a bar for each size.
func chart(results []result) string {
	var bars strings.Builder
	parity, lines, bar, last := chartX(perSecond, 1), 0, 0, ""
	for _, r := range results {
		if r.group != core || r.bestPeer() == 0 {
			continue
		}
		bar++
		if r.name != last {
			lines, bar, last = lines+1, 0, r.name
		}
		y := chartTop + (lines-1)*chartLine + 5 + bar*15
		if bar == 0 {
			fmt.Fprintf(&bars, `<text x="12" y="%d">%s</text><text x="12" y="%d" class="small">against %s</text>`+"\n",
				y+12, html.EscapeString(r.title), y+26, html.EscapeString(r.sides[r.bestPeer()].name))
		}
		x, class := chartX(r.unit, r.score()), "other"
		label := max(x, parity)
		if r.judged() {
			class, label = r.verdict(), max(label, chartX(r.unit, r.must))
		}
		fmt.Fprintf(&bars, `<rect x="%.1f" y="%d" width="%.1f" height="13" class="%s"/><text x="%.1f" y="%d" class="small">%s at %s</text>`+"\n",
			min(x, parity), y, math.Abs(x-parity), class, label+6, y+11, r.scoreText(), sizeName(r.size))
		if r.judged() {
			fmt.Fprintf(&bars, `<path d="M%.1f %dv17" stroke="#111" stroke-width="2"/>`+"\n", chartX(r.unit, r.must), y-2)
		}
	}

	var b strings.Builder
	bottom := chartTop + lines*chartLine
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13" role="img">
<title>Reel beside its peers</title>
<style>.small{font-size:11px;fill:#555}.pass,.goal{fill:#2166ac}.miss{fill:#d6604d}.other{fill:#b8c4d0}</style>
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="12" y="22" font-size="16" font-weight="bold">How many times better Reel is than its peer</text>
<text x="12" y="40" class="small">Medians, on a logarithmic axis. A black mark is what the row must reach, and a red bar misses it. Grey bars have no target.</text>
`, chartWidth, bottom+26)
	for _, times := range []float64{0.1, 1, 10, 100, 1000} {
		x := chartX(perSecond, times)
		fmt.Fprintf(&b, `<path d="M%.1f %dV%d" stroke="#ddd"/><text x="%.1f" y="%d" text-anchor="middle" class="small">%gx</text>`+"\n",
			x, chartTop, bottom, x, bottom+16, times)
	}
	return b.String() + "<g>\n" + bars.String() + "</g>\n</svg>\n"
}
