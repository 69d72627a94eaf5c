package queue

import (
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

// The server starts a patch over whenever another lands first, so a crowd's joins can keep the holder's release
// from landing for seconds. A waiter has two signs of such a crowd: the races that it loses, and slow reads.
// Without the rules for slow reads, a release among 250 newcomers does not land in time on a server with 2 cores.
const (
	// roomAfterRace is how many slots must be free for a waiter that has just lost a race to try again.
	// With fewer, a crowd would keep colliding on the last ones.
	roomAfterRace = record.Slots / 4
	// racesBeforeJoining is how many races a waiter loses before it queues even for a Lease that looks free.
	// One that is far from the server would otherwise never find it free for long enough.
	racesBeforeJoining = 2

	// slowRead is the time after which a newcomer stays out of the queue, and comes back later.
	slowRead = 300 * time.Millisecond
	// After a read slower than quickRead, a waiter picks from only oneSlotRead/took slots. Joins for one slot all
	// end when the first lands, while joins for different ones keep starting each other over.
	quickRead   = 100 * time.Millisecond
	oneSlotRead = 500 * time.Millisecond
)

// Load is what a waiter has met since it last slept.
type Load struct {
	Races    int           // how many it has lost
	ReadTook time.Duration // zero if it has not read
}

// choose returns which of the free slots to try for, counting from the lowest. pick is a random number.
func (l Load) choose(free, pick int) int {
	switch {
	case l.ReadTook > quickRead:
		return pick % min(max(int(oneSlotRead/l.ReadTook), 1), free)
	case free == 1:
		return 0
	}
	// The lowest is left to the slowest waiters. They aim at no other, and a lost race costs them seconds.
	return 1 + pick%(free-1)
}

// findsRoom reports whether the queue has enough free slots for the waiter to try for one.
func (w Waiter) findsRoom(q record.Queue, load Load) bool {
	if load.Races > 0 && !w.joined {
		return q.Room() >= roomAfterRace
	}
	return q.Room() > 0
}

// keepsLosing reports whether the waiter should stop racing for a free Lease, and queue for it.
func (w Waiter) keepsLosing(load Load) bool { return w.racesLost+load.Races >= racesBeforeJoining }

// yieldsTo reports whether a newcomer should spare a swamped server the write of step.
func (w Waiter) yieldsTo(load Load, step Step) bool {
	switch {
	case w.joined:
		return false
	case load.Races > 0:
		return load.ReadTook > slowRead
	case step.Action == Take && w.yields == 0:
		return false // It has seen no sign of anyone else.
	}
	return load.ReadTook > slowRead<<w.yields // So a server that is always slow only delays it.
}

// yielded returns the waiter after it has stayed out because of load.
func (w Waiter) yielded(load Load) Waiter {
	w.racesLost += load.Races
	if load.Races == 0 {
		w.yields++
	}
	return w
}
