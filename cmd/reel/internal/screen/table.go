package screen

import (
	"strings"
	"text/tabwriter"
)

// Table lines up rows in columns. It shows an empty cell as "-", and leaves out
// a column that has nothing below its heading.
type Table struct{ rows [][]string }

// NewTable returns a table with these headings.
func NewTable(headings ...string) *Table { return &Table{rows: [][]string{headings}} }

// Add adds a row, which has a cell for each heading.
func (t *Table) Add(cells ...string) { t.rows = append(t.rows, cells) }

// String returns the lines of the table, or nothing if no row was added.
func (t *Table) String() string {
	if len(t.rows) == 1 {
		return ""
	}
	used := make([]bool, len(t.rows[0]))
	for _, row := range t.rows[1:] {
		for i, cell := range row {
			used[i] = used[i] || cell != ""
		}
	}
	var out strings.Builder
	w := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	for _, row := range t.rows {
		var cells []string
		for i, cell := range row {
			if cell == "" {
				cell = "-"
			}
			if used[i] {
				cells = append(cells, strings.ReplaceAll(Escape(cell), "\t", `\t`))
			}
		}
		_, _ = w.Write([]byte(strings.Join(cells, "\t") + "\n")) // a Builder never fails
	}
	_ = w.Flush()
	return out.String()
}

// If returns cell if show is true, and otherwise an empty one.
func If(show bool, cell string) string {
	if show {
		return cell
	}
	return ""
}
