package cursor

// CountPlanes is the number of binary digits in a count. A plane is the Set of the
// offsets whose count has a 1 in one digit.
const CountPlanes = 31

// Counts keeps a small number for each offset, zero at first. Digit i of every
// number is kept in one Set, so that offsets with equal counts cost a few bits
// each, and are raised a word at a time. The zero Counts is ready for use.
type Counts struct{ planes []*Set }

// Planes returns the sets in use, lowest digit first. [Set.Track] has been called
// on each.
func (c *Counts) Planes() []*Set { return c.planes }

// Plane returns the set for digit i, and creates it if need be. It is for loading
// saved counts.
func (c *Counts) Plane(i int) *Set {
	for len(c.planes) <= i {
		s := new(Set)
		s.Track()
		c.planes = append(c.planes, s)
	}
	return c.planes[i]
}

// Increment adds one to the count of each of w's offsets.
func (c *Counts) Increment(w Word) {
	for i := 0; w.Bits != 0 && i < CountPlanes; i++ {
		plane := c.Plane(i)
		carry := plane.RemoveWord(w)
		plane.AddWord(w.And(^carry.Bits))
		w = carry
	}
}

// Clear sets the counts of w's offsets to zero.
func (c *Counts) Clear(w Word) {
	for _, plane := range c.planes {
		plane.RemoveWord(w)
	}
}

// Group returns the count of w's lowest offset, and all of w's offsets that have it.
func (c *Counts) Group(w Word) (count int, same Word) {
	lowest := w.Bits & -w.Bits
	for i, plane := range c.planes {
		if digits := plane.Bits(w.Base); digits&lowest != 0 {
			count, w = count|1<<i, w.And(digits)
		} else {
			w = w.And(^digits)
		}
	}
	return count, w
}
