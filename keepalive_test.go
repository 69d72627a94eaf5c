package leaselock_test

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/leaselock/leaselock"
)

func TestLossIsSignalledBeforeAnotherHolds(t *testing.T) {
	onServers(t, func(e *env) {
		a := e.peer("a")
		l := a.lock(leaselock.WithTTL(3 * time.Second))
		held := e.acquire(e.Context(), l)
		a.tap.Set(e.hang)
		next := e.acquire(e.Context(), e.peer("b").lock())
		wantErr(e.T, context.Cause(held), leaselock.ErrLost)
		above(e.T, "the next token", token(next), token(held))
		wantErr(e.T, l.Release(held), leaselock.ErrLost)
	})
}

func TestALossNamesItsCause(t *testing.T) {
	inMemory(t, func(e *env) {
		var log logBook
		a := e.peer("a", leaselock.WithLogger(log.logger()))
		held := e.acquire(e.Context(), a.lock(leaselock.WithTTL(3*time.Second)))
		a.tap.Set(unreachable)
		e.lost(held)
		wantErr(e.T, context.Cause(held), syscall.ECONNREFUSED)
		equal(e.T, "depth", leaselock.Depth(held), 1)
		log.await(e.T, "Lost a lock", 1)
	})
}

func TestTheMarginIsAThirdOfTheTTLUpToFiveSeconds(t *testing.T) {
	onFakes(t, func(e *env) {
		for ttl, want := range map[time.Duration]time.Duration{3: 2, 15: 10, 60: 55} {
			l := e.peer("a").lock(leaselock.WithTTL(ttl*time.Second), leaselock.WithoutKeepAlive())
			start := time.Now()
			held := e.acquire(e.Context(), l)
			e.lost(held)
			equal(e.T, "time to loss", time.Since(start), want*time.Second)
			wantErr(e.T, l.Release(held), leaselock.ErrLost)
			equal(e.T, "holder", e.holder(), "")
		}
	})
}

func TestKeepAliveHoldsForManyTTLs(t *testing.T) {
	onFakes(t, func(e *env) {
		held := e.acquire(e.Context(), e.peer("a").lock())
		_, err := e.peer("b").lock().Acquire(e.within(5 * time.Minute))
		wantHeld(e.T, err, "a")
		must(e.T, held.Err())
	})
}

func TestAfterLossEveryCallSaysSo(t *testing.T) {
	conformance(t, func(e *env) {
		l := e.peer("a").lock(leaselock.WithTTL(time.Hour))
		outer := e.acquire(e.Context(), l)
		inner := e.acquire(context.WithoutCancel(outer), l)
		local := e.start(e.Context(), l)
		e.steal("thief")

		e.untouched(func() {
			_, err := l.Acquire(inner)
			wantErr(e.T, err, leaselock.ErrLost)
			wantErr(e.T, context.Cause(outer), leaselock.ErrLost)
			wantErr(e.T, context.Cause(inner), leaselock.ErrLost)
			wantErr(e.T, l.Renew(inner), leaselock.ErrLost)
			wantErr(e.T, l.Release(inner), leaselock.ErrLost)
		})
		e.remove()
		_, err := l.Acquire(context.WithoutCancel(outer))
		wantErr(e.T, err, leaselock.ErrLost) // Nothing is silently acquired again.
		e.waiting(local)                     // The Lease is free, but the old holder is still inside.

		wantErr(e.T, l.Release(outer), leaselock.ErrLost)
		equal(e.T, "the next hold's depth", leaselock.Depth(e.granted(local)), 1)
	})
}

func TestDoReportsALossThatFnDidNotSee(t *testing.T) {
	everywhere(t, func(e *env) {
		err := leaselock.Do(e.Context(), e.peer("a").lock(), func(context.Context) error {
			e.steal("thief")
			return nil
		})
		wantErr(e.T, err, leaselock.ErrLost)
		equal(e.T, "holder", e.holder(), "thief")
	})
}

func TestMaxHoldEndsTheHoldAndItsRenewal(t *testing.T) {
	everywhere(t, func(e *env) {
		l := e.peer("a").lock(leaselock.WithTTL(3*time.Second), leaselock.WithMaxHold(2500*time.Millisecond))
		start := time.Now()
		held := e.acquire(e.Context(), l)
		e.lost(held)
		above(e.T, "the time that it lasted", time.Since(start), 2500*time.Millisecond-1)
		wantErr(e.T, context.Cause(held), leaselock.ErrOverdue)
		e.acquire(e.Context(), e.peer("b").lock())
		wantErr(e.T, l.Release(held), leaselock.ErrLost, leaselock.ErrOverdue)
	})
}
