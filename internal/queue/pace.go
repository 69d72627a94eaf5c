package queue

import (
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	// minPoll is the shortest time between the reads of a first-in-line that cannot watch.
	minPoll = 20 * time.Millisecond
	// maxSilence is the longest that a quiet watch is believed.
	maxSilence = 10 * time.Second

	// A waiter that finds the queue full backs off between these two.
	minOutside = 400 * time.Millisecond
	maxOutside = 4 * time.Second
)

// Watch is what a waiter knows of its watch.
type Watch int

// The states of a watch.
const (
	Working  Watch = iota
	Unproven       // it has not yet delivered the waiter's own join
	Broken
)

// ReadInterval returns how long to go without news before reading the Lease again.
func (w Waiter) ReadInterval(r record.Reading, step Step, watch Watch) time.Duration {
	beforePassed := Grace(1, w.Hold.TTL) * 3 / 5
	switch {
	case step.Outside:
		// The longer the queue has been full, the larger the crowd is likely to be.
		return min(max(r.Now.Local.Sub(w.Arrived), minOutside), maxOutside, w.Hold.TTL/4)
	case watch == Broken, w.passed: // A missed turn is the only sign of a watch that is late.
		// A hold that has lasted long is likely to go on. Even so, look again before those behind pass.
		return min(max(r.Unchanged()/2, minPoll*time.Duration(1+len(step.Ahead))), beforePassed)
	case watch == Unproven:
		return min(HandOverAge, w.Hold.TTL/2)
	}
	return min(w.Hold.TTL/2, maxSilence)
}
