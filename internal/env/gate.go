package env

// Task is a kind of work that the engine does after a wait.
type Task uint8

const (
	// Timer is work that a timer starts.
	Timer Task = iota
	// Delivery is a feed's delivery goroutine, or a receive call that has been woken.
	Delivery
	// Read is the rest of a delivery, from where it lets go of the lock to read the log.
	Read
	// Handover is the rest of a delivery, from where its messages have been put in flight.
	Handover
)

// Gates makes a Gate for each task. It is called by whoever arranges the task, so
// the order of the calls does not depend on how goroutines are scheduled.
type Gates func(Task) Gate

// New returns a gate, which is always open if g is nil.
func (g Gates) New(t Task) Gate {
	if g == nil {
		return nil
	}
	return g(t)
}

// Gate holds a task back until the simulation lets it run.
type Gate func()

// Pass waits until the gate opens. The caller holds no lock.
func (g Gate) Pass() {
	if g != nil {
		g()
	}
}
