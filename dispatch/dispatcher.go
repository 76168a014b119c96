package dispatch

import (
	"math"
	"time"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/wire"
)

// Instant is a reading of a monotonic clock.
type Instant time.Duration

// Never is later than every Instant.
const Never Instant = math.MaxInt64

func (t Instant) add(d time.Duration) Instant { return t + min(Instant(d), Never-1-t) }

// Config is a subscription's stored settings, with defaults filled in.
type Config struct {
	Options wire.SubscriptionOptions
	Lanes   Lanes
	Paused  bool
}

// Dispatcher is the state of one subscription. It is not safe for concurrent use.
type Dispatcher struct {
	config Config
	router *Router
	epoch  wire.Epoch
	fenced bool // a seek is between its pause and its resume

	progress  *Progress
	end, next wire.Offset
	// See the package comment.
	waiting, unsorted, held, dying cursor.Set
	// suspect messages may have killed whoever held them last.
	suspect    cursor.Set
	savedReach wire.Offset

	consumers []*Consumer
	lastID    uint64
	ghosts    []*Ghost
	base      *lane
	lanes     []*lane // base first
	named     map[string]*lane
	keys      keyState

	deadline Instant // no timeout or grace period ends before this
	woken    []*Consumer
	retries  []Retry
	dead     []deadWord
	totals   wire.Totals
	scratch  []flight
}

// New returns the dispatcher of a subscription that has got as far as p, on a
// log that ends at end and whose waiting messages are not yet due.
func New(c Config, epoch wire.Epoch, p *Progress, end wire.Offset, waiting *cursor.Set, now Instant) *Dispatcher {
	d := &Dispatcher{config: c, end: end, named: make(map[string]*lane), deadline: Never}
	d.base = &lane{}
	d.base.servers = &d.base.crew
	d.lanes = []*lane{d.base}
	d.begin(epoch, p, waiting)
	d.Configure(c, now)
	return d
}

// Configure applies new settings. Mode and StrictOrder may change only while no
// consumer is attached.
func (d *Dispatcher) Configure(c Config, now Instant) {
	old := d.config
	d.config = c
	if d.router == nil || old.Options.Mode != c.Options.Mode || old.Options.StrictOrder != c.Options.StrictOrder ||
		old.Lanes.routing != c.Lanes.routing {
		d.router = newRouter(c)
		d.rescan()
		d.tidyFormer(old.Lanes)
	}
	if old.Options.MaxAttempts != c.Options.MaxAttempts {
		d.condemnExhausted()
	}
	if old.Options.AckTimeout != c.Options.AckTimeout {
		for _, consumer := range d.consumers {
			d.Extend(consumer, wire.AnyPass, cursor.Everything(), 0, now)
		}
	}
	d.regroup(now)
}

// rescan forgets where unacked messages were sorted to.
func (d *Dispatcher) rescan() {
	d.next, d.unsorted = d.progress.acked.Floor(), cursor.Set{}
	for _, l := range d.lanes {
		l.ready, l.keyed, l.frontier, l.crew.queued = cursor.Set{}, cursor.Set{}, 0, 0
	}
	for _, c := range d.consumers {
		c.queue = cursor.Set{}
	}
	d.keys.rescan(d)
}

// Progress returns the current epoch's progress, for saving.
func (d *Dispatcher) Progress() *Progress { return d.progress }

// Epoch returns the current epoch.
func (d *Dispatcher) Epoch() wire.Epoch { return d.epoch }

// Appended says that the log's committed messages now end at end.
func (d *Dispatcher) Appended(end wire.Offset) {
	if end <= d.end {
		return
	}
	n := end - d.end
	d.end = end
	// The rest are woken in a chain, but a chain is only as quick as its reads.
	for ; n > 0 && d.rouse(); n-- {
	}
}

// Delay says that the messages of r, which are not committed yet, have a
// NotBefore that is still to come.
func (d *Dispatcher) Delay(r wire.Range) { d.waiting.Add(r) }

// Due says that the NotBefore of the messages of r has come.
func (d *Dispatcher) Due(r wire.Range) { d.readmit(&d.waiting, r) }

// RetryDue says that the delay of a [Retry] has passed.
func (d *Dispatcher) RetryDue(r wire.Range) { d.readmit(&d.progress.retrying, r) }

func (d *Dispatcher) readmit(from *cursor.Set, r wire.Range) {
	for w := range from.Words(r) {
		d.giveBack(from.RemoveWord(w))
	}
	d.rouse()
}

// giveBack makes w's messages deliverable again. Fresh ones will be come across.
func (d *Dispatcher) giveBack(w cursor.Word) { d.unsorted.AddWord(w.Within(wire.Range{End: d.next})) }

// Timed reports whether Take needs to be told the time.
func (d *Dispatcher) Timed() bool { return d.config.Options.AckTimeout > 0 }

// Deadline returns when Tick is next needed.
func (d *Dispatcher) Deadline() Instant { return d.deadline }

// Tick ends the ack timeouts and grace periods that have run out.
func (d *Dispatcher) Tick(now Instant) {
	if now < d.deadline {
		return
	}
	d.deadline = Never
	for _, c := range d.consumers {
		d.expire(c, now)
	}
	d.regroup(now)
}

// Woken returns the consumers that have had something to do since they were
// last told that they had not. The slice is valid until the next event.
func (d *Dispatcher) Woken() []*Consumer {
	woken := d.woken
	d.woken = d.woken[:0]
	return woken
}
