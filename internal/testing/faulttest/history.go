package faulttest

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/anishathalye/porcupine"

	"github.com/reel/reel/wire"
)

type outcome int

const (
	done    outcome = iota
	refused         // so it had no effect
	unknown
)

// span is who made a call, and when it began and ended.
type span struct {
	caller     int
	start, end int64
}

type appendCall struct {
	span
	value  string
	offset wire.Offset
	outcome
}

type readCall struct {
	span
	got uint64
}

type seekCall struct {
	span
	result wire.SeekResult
	outcome
}

// observation is a message as anyone saw it.
type observation struct {
	offset wire.Offset
	value  string
}

// delivery is the result of a receive call, and when that began.
type delivery struct {
	consumer string
	start    int64
	epoch    wire.Epoch
	offset   wire.Offset
}

// message names an offset within an epoch, which is what an ack is for.
type message struct {
	epoch  wire.Epoch
	offset wire.Offset
}

// syncCall is a consumer's sync that succeeded, when it ended, and the acks that it covers.
type syncCall struct {
	consumer string
	end      int64
	acked    []message
}

// floorRead is the lowest unacked message as a call saw it, and when that began.
type floorRead struct {
	start int64
	message
}

type history struct {
	appends      []appendCall
	ends, epochs []readCall
	seeks        []seekCall
	observations []observation
	deliveries   []delivery // each consumer's are in order
	syncs        []syncCall
	floors       []floorRead
}

// finalState is the state in which the cluster came to rest, with nothing unacked.
type finalState struct {
	start, end wire.Offset
	epoch      wire.Epoch
	target     wire.Offset // of the seek that began the epoch
}

func (h *history) summary() string {
	var appends, seeks [3]int
	for _, a := range h.appends {
		appends[a.outcome]++
	}
	for _, s := range h.seeks {
		seeks[s.outcome]++
	}
	return fmt.Sprintf("done, refused and unknown: appends %v, seeks %v; %d reads, %d deliveries, %d syncs",
		appends, seeks, len(h.ends)+len(h.epochs), len(h.deliveries), len(h.syncs))
}

func (h *history) check(final finalState) error {
	return errors.Join(h.checkLog(final), h.checkEpochs(final), h.checkFence(), h.checkSyncedAcks(), h.checkNothingMissed(final))
}

// checkLog checks that each offset has one message and each message one offset, that each
// message was appended, and that the appends and the reads of the log's end are linearizable.
func (h *history) checkLog(final finalState) error {
	values, offsets := map[wire.Offset]string{}, map[string]wire.Offset{}
	observations := slices.Clone(h.observations)
	sent := map[string]bool{}
	for _, a := range h.appends {
		sent[a.value] = true
		if a.outcome == done {
			observations = append(observations, observation{a.offset, a.value})
		}
	}
	for _, s := range observations {
		if other, ok := values[s.offset]; ok && other != s.value {
			return fmt.Errorf("offset %d has held both %q and %q", s.offset, other, s.value)
		} else if other, ok := offsets[s.value]; ok && other != s.offset {
			return fmt.Errorf("%q was stored twice, at offsets %d and %d", s.value, other, s.offset)
		} else if !sent[s.value] {
			return fmt.Errorf("%q at offset %d was never appended", s.value, s.offset)
		} else if s.offset >= final.end {
			return fmt.Errorf("%q at offset %d was lost: the log ends at %d", s.value, s.offset, final.end)
		}
		values[s.offset], offsets[s.value] = s.value, s.offset
	}

	c := counter{name: "the log's end", end: uint64(final.end), reads: h.ends}
	for _, a := range h.appends {
		offset, seen := offsets[a.value]
		switch {
		case seen && a.outcome == refused:
			return fmt.Errorf("%q was refused, and is at offset %d", a.value, offset)
		case seen && a.outcome == unknown:
			a.end = math.MaxInt64
			fallthrough
		case seen:
			c.steps = append(c.steps, readCall{a.span, uint64(offset)})
		case a.outcome == unknown:
			c.possible = append(c.possible, a.span)
		}
	}
	return c.check()
}

func (h *history) checkEpochs(final finalState) error {
	c := counter{name: "the epoch", first: 1, end: uint64(final.epoch), reads: h.epochs}
	for _, s := range h.seeks {
		switch s.outcome {
		case done:
			c.steps = append(c.steps, readCall{s.span, uint64(s.result.Epoch) - 1})
		case unknown:
			c.possible = append(c.possible, s.span)
		case refused:
		}
	}
	return c.check()
}

// counter is the history of a number that goes up by one at a time.
type counter struct {
	name       string
	first, end uint64
	steps      []readCall // each with the value that it raised
	reads      []readCall
	possible   []span // steps that may or may not have happened
}

func (c *counter) check() error {
	// An increase that no call confirmed must be one of the possible steps. Assigning them
	// in the order in which they began accepts every history that any other order would.
	known := map[uint64]bool{}
	for _, s := range c.steps {
		known[s.got] = true
	}
	slices.SortFunc(c.possible, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	for n := c.first; n < c.end; n++ {
		if known[n] {
			continue
		} else if len(c.possible) == 0 {
			return fmt.Errorf("%s went past %d, and no call accounts for that", c.name, n)
		}
		c.possible[0].end = math.MaxInt64
		c.steps, c.possible = append(c.steps, readCall{c.possible[0], n}), c.possible[1:]
	}

	// An operation's input is what it adds, and its output the value that it found.
	ops := []porcupine.Operation{{Input: uint64(0), Output: c.end, Call: math.MaxInt64 - 1, Return: math.MaxInt64}}
	for adds, calls := range [][]readCall{c.reads, c.steps} {
		for _, r := range calls {
			ops = append(ops, porcupine.Operation{ClientId: r.caller, Input: uint64(adds), Output: r.got, Call: r.start, Return: r.end})
		}
	}
	model := porcupine.Model{
		Init: func() any { return c.first },
		Step: func(state, input, output any) (bool, any) {
			n, _ := state.(uint64)
			adds, _ := input.(uint64)
			return output == state, n + adds
		},
	}
	if !porcupine.CheckOperations(model, ops) {
		return fmt.Errorf("the %d operations on %s are not linearizable", len(ops), c.name)
	}
	return nil
}

// checkFence checks that no consumer's epoch goes down, that none gets a message
// from before a seek that has returned without naming it, and that no epoch has a
// message from before its target.
func (h *history) checkFence() error {
	latest := map[string]wire.Epoch{}
	for _, d := range h.deliveries {
		if d.epoch < latest[d.consumer] {
			return fmt.Errorf("%s went back from epoch %d to %d", d.consumer, latest[d.consumer], d.epoch)
		}
		latest[d.consumer] = d.epoch
		for _, s := range h.seeks {
			switch r := s.result; {
			case s.outcome != done:
			case d.epoch < r.Epoch && d.start > s.end && !slices.Contains(r.Unconfirmed, d.consumer):
				return fmt.Errorf("stale delivery: %+v came after the seek %+v", d, s)
			case d.epoch == r.Epoch && d.offset < r.Offset:
				return fmt.Errorf("%+v is from before the target of %+v", d, s)
			}
		}
	}
	return nil
}

// checkSyncedAcks checks that once an ack has been synced, its message neither counts as
// unacked nor comes to that consumer again. Another consumer may still hand out a copy
// that it prefetched from an earlier leader.
func (h *history) checkSyncedAcks() error {
	synced := map[message][]syncCall{}
	for _, s := range h.syncs {
		for _, m := range s.acked {
			synced[m] = append(synced[m], s)
		}
	}
	for _, f := range h.floors {
		for _, s := range synced[f.message] {
			if f.start > s.end {
				return fmt.Errorf("%+v counts as unacked after %s synced its ack", f.message, s.consumer)
			}
		}
	}
	for _, d := range h.deliveries {
		for _, s := range synced[message{d.epoch, d.offset}] {
			if d.consumer == s.consumer && d.start > s.end {
				return fmt.Errorf("%+v came again after its ack was synced", d)
			}
		}
	}
	return nil
}

// checkNothingMissed would fail if an ack from before the last seek had counted.
func (h *history) checkNothingMissed(final finalState) error {
	got := map[wire.Offset]bool{}
	for _, d := range h.deliveries {
		got[d.offset] = got[d.offset] || d.epoch == final.epoch
	}
	for o := final.target; o < final.end; o++ {
		if !got[o] {
			return fmt.Errorf("offset %d counts as acked, and was never delivered in epoch %d", o, final.epoch)
		}
	}
	return nil
}
