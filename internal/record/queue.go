package record

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// Slots is the most waiters that a queue holds. Each of them is sent every write, so a longer queue
	// slows all of them down.
	Slots = 32

	// A slot is an annotation from leaselock/queue-00 to -31, with the value "<ticket> <holderIdentity>".
	slotPrefix = Prefix + "queue-"
	maxTicket  = 1 << 62

	// queueManager is a field manager apart from the holders', so that queue writes do not look like renewals.
	queueManager = "leaselock-queue"

	// maxJunk bounds the malformed entries that one write clears, since a patch has a limit on its length.
	maxJunk = 2 * Slots
)

var slotKeys = func() (keys [Slots]string) {
	for i := range keys {
		keys[i] = fmt.Sprintf("%s%02d", slotPrefix, i)
	}
	return keys
}()

// A Waiter is a place in line. The zero Ticket stands behind everyone.
type Waiter struct {
	Ticket int64
	Holder string // the holderIdentity that it will write

	key string
}

// Name returns the waiter's identity.
func (w Waiter) Name() string { return identityOf(w.Holder) }

func (w Waiter) compare(other Waiter) int {
	return cmp.Or(cmp.Compare(w.Ticket, other.Ticket), strings.Compare(w.Holder, other.Holder))
}

// A Queue is the waiters on a Lease. It is advice on who should try when, and grants nothing.
type Queue struct {
	Waiters []Waiter // first in line first

	r    Record
	junk []string // the keys of malformed entries
}

// Queue reads the queue.
func (r Record) Queue() Queue {
	q := Queue{r: r}
	for key, value := range r.Annotations {
		if !strings.HasPrefix(key, slotPrefix) {
			continue
		}
		number, holder, _ := strings.Cut(value, " ")
		ticket, err := strconv.ParseInt(number, 10, 64)
		if _, isSlot := slices.BinarySearch(slotKeys[:], key); isSlot && err == nil && ticket > 0 && ticket <= maxTicket && holder != "" {
			q.Waiters = append(q.Waiters, Waiter{Ticket: ticket, Holder: holder, key: key})
		} else {
			q.junk = append(q.junk, key)
		}
	}
	slices.SortFunc(q.Waiters, Waiter.compare)
	slices.Sort(q.junk)
	return q
}

// NextTicket returns a ticket behind all that are in line. Counting from the time as well keeps newcomers
// in order who have not seen each other's entries, and needs no clock to be right for those who have.
func (q Queue) NextTicket(now time.Time) int64 {
	ticket := max(now.UnixMicro(), 1)
	if n := len(q.Waiters); n > 0 {
		ticket = max(ticket, q.Waiters[n-1].Ticket+1)
	}
	return min(ticket, maxTicket)
}

// Ahead returns how many stand in front of w, whether or not w has an entry.
func (q Queue) Ahead(w Waiter) int {
	if w.Ticket == 0 {
		return len(q.Waiters)
	}
	n, _ := slices.BinarySearchFunc(q.Waiters, w, Waiter.compare)
	return n
}

// Has reports whether holder has an entry.
func (q Queue) Has(holder string) bool {
	return slices.ContainsFunc(q.Waiters, func(w Waiter) bool { return w.Holder == holder })
}

// Room returns the number of free slots.
func (q Queue) Room() int { return Slots - len(q.Waiters) }

// Open reports whether the queue may be written to. Under another implementation's hold it may not: any
// write can fail that holder's next Update.
func (q Queue) Open() bool { return q.r.Exists && (q.r.Free() || q.r.Kind() != Foreign) }

// Join writes w into the nth free slot, where n is less than Room. Testing the slot keeps the cap exact.
func (q Queue) Join(w Waiter, n int) *Write {
	free := slices.DeleteFunc(slices.Clone(slotKeys[:]), func(key string) bool {
		return slices.ContainsFunc(q.Waiters, func(w Waiter) bool { return w.key == key })
	})
	key := free[n]
	var anchor *Waiter
	if n := len(q.Waiters); n > 0 {
		anchor = &q.Waiters[n-1] // The last in line will be there the longest.
	}
	p := q.r.stillOurs(anchor)
	if junk, ok := q.r.Annotations[key]; ok {
		p = append(p, test(entryPath(pathAnnotations, key), junk))
	} else if len(q.r.Annotations) > 0 {
		p = append(p, test(entryPath(pathAnnotations, key), null))
	}
	entry := Meta{}.annotated(key, strconv.FormatInt(w.Ticket, 10)+" "+w.Holder)
	return &Write{Patch: append(p, q.r.add(entry)...), Manager: queueManager}
}

// Leave removes the entries of holder, who must have one.
func (q Queue) Leave(holder string) *Write {
	var p Patch
	for _, w := range q.Waiters {
		if w.Holder == holder && p == nil {
			p = q.r.stillOurs(&w)
		}
		if w.Holder == holder {
			p = append(p, removeAnnotation(w.key)...)
		}
	}
	return &Write{Patch: p, Manager: queueManager}
}

// Take is Record.Take that also clears the holder's own entries, the first passed entries, and malformed ones.
// Should it hit a waiter that is alive, that one joins again with its old ticket.
func (q Queue) Take(h Hold, passed int, now time.Time) *Write {
	take := q.r.Take(h, now)
	for i, w := range q.Waiters {
		if i < passed || w.Holder == h.Holder {
			take.Patch = append(take.Patch, removeAnnotation(w.key)...)
		}
	}
	for _, key := range q.junk[:min(len(q.junk), maxJunk)] {
		take.Patch = append(take.Patch, removeAnnotation(key)...)
	}
	return take
}

// Grace returns how long a waiter with this many ahead of it leaves an available Lease to them.
// One dead waiter costs less than a second, and a full queue of them 3/5 of the TTL at most.
func Grace(ahead int, ttl time.Duration) time.Duration {
	if ahead == 0 {
		return 0
	}
	// The first step is long enough for a waiter that polls. The rest only keep the order.
	first := min(800*time.Millisecond, ttl/3)
	step := min(250*time.Millisecond, (ttl/5*3-first)/Slots)
	return first + time.Duration(ahead-1)*step
}
