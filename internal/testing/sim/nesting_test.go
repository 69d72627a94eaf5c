package sim_test

import (
	"context"
	"slices"
	"testing"
	"time"
)

// nestingBound is the time by which every request must have finished, though all its waits outlast a turn.
const nestingBound = 10 * time.Minute

// newNest makes a program that takes every key, each inside the one before, in any order.
func newNest(d *dice, keys []string) program {
	var p program
	for _, key := range keys {
		p = slices.Insert(p, d.below(len(p)+1), ask{kind: askLock, keys: []string{key}, nested: true})
	}
	return p
}

// runNests is the hardest case for a Waitlist: requests nest the same keys in different orders, and a blocking caller
// keeps each key busy for longer than a turn lasts. Reconciles are then not bounded, but every request must finish.
func (w *world) runNests(t *testing.T) {
	d := newDice(w.seed, 0)
	w.keys = []string{"x", "y", "z"}
	w.runFleet(t, d, func(ctx context.Context, f *fleet) {
		f.newProgram = func(d *dice) program { return newNest(d, f.keys) }
		for id := range 2 + d.uint64()%3 {
			f.startReplica(ctx, 1+id)
		}
		for i, key := range f.keys {
			f.block(ctx, uint64(5+i), func(d *dice) (string, time.Duration) {
				return key, window + d.upTo(maxKeep-window)
			})
		}
		for f.unfinished() != nil && time.Since(w.start) < nestingBound {
			time.Sleep(time.Second)
		}
	})
}

func TestNestsBehindLongHolds(t *testing.T) {
	simulate(t, (*world).runNests, func(sum *totals) {
		t.Logf("%d requests, %d faults, %d sections", sum.requests.Load(), sum.faults.Load(), sum.holds.Load())
	})
}
