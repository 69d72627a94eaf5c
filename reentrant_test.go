package leaselock_test

import (
	"context"
	"testing"
	"time"

	"github.com/leaselock/leaselock"
)

func TestReentryCountsThroughAnyLockOfTheClient(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		first, second := a.lock(leaselock.WithTTL(time.Hour)), a.lock(leaselock.WithTTL(time.Second))
		outer := e.acquire(e.Context(), first)
		derived, cancel := context.WithCancel(outer)
		defer cancel()
		middle := e.acquire(derived, second)
		inner, err := first.TryAcquire(context.WithoutCancel(middle))
		must(e.T, err)
		equal(e.T, "depth", leaselock.Depth(outer), 3)
		equal(e.T, "token", token(inner), token(outer))
		equal(e.T, "the first Lock's TTL", *e.lease().Spec.LeaseDurationSeconds, 3600)
		_, err = e.peer("a").lock().TryAcquire(inner)
		wantHeld(e.T, err, "a") // Another Client contends, whatever the context.

		must(e.T, second.Release(inner))
		must(e.T, first.Release(middle))
		must(e.T, inner.Err())
		e.busy(second, "a")
		must(e.T, second.Release(outer))
		for _, ctx := range []context.Context{outer, middle, inner} {
			wantErr(e.T, context.Cause(ctx), context.Canceled)
			equal(e.T, "depth", leaselock.Depth(ctx), 0)
		}

		requests := a.tap.Count()
		wantErr(e.T, first.Release(outer), leaselock.ErrNotHeld)
		_, err = first.Acquire(outer)
		wantErr(e.T, err, context.Canceled)
		equal(e.T, "requests", a.tap.Count(), requests)
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestTheContextEndsBeforeTheLeaseIsFreed(t *testing.T) {
	everywhere(t, func(e *env) {
		l := e.peer("a").lock()
		held := e.acquire(e.Context(), l)
		b := e.start(e.Context(), e.peer("b").lock())
		e.waiting(b)
		released := make(chan error)
		go func() { released <- l.Release(held) }()
		e.granted(b)
		wantErr(e.T, held.Err(), context.Canceled)
		must(e.T, <-released)
	})
}

func TestHoldsOnSeveralKeysNest(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		x, y := a.lockOn("x"), a.lockOn("y")
		inX := e.acquire(e.Context(), x)
		inY := e.acquire(inX, y)
		equal(e.T, "depth in y", leaselock.Depth(inY), 1)
		again := e.acquire(inY, x)
		equal(e.T, "depth back in x", leaselock.Depth(again), 2)
		equal(e.T, "token back in x", token(again), token(inX))

		must(e.T, x.Release(again))
		must(e.T, y.Release(again))
		must(e.T, inX.Err())
		equal(e.T, "holder of y", e.at("y").holder(), "")
		e.busy(x, "a")
	})
}

func TestGoroutinesGivenAHeldContextShareTheHold(t *testing.T) {
	everywhere(t, func(e *env) {
		l := e.peer("a").lock()
		held := e.acquire(e.Context(), l)
		together(10, func(int) {
			if _, err := l.Acquire(held); err != nil {
				e.Error(err)
			}
		})
		equal(e.T, "depth", leaselock.Depth(held), 11)
		together(11, func(int) {
			if err := l.Release(held); err != nil {
				e.Error(err)
			}
		})
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestSharedCountBelongsToTheLockValue(t *testing.T) {
	everywhere(t, func(e *env) {
		a, b := e.peer("a"), e.peer("b").lock()
		l := a.lock(leaselock.WithSharedCount())
		blocker := e.acquire(e.Context(), b)
		one, two := e.start(e.Context(), l), e.start(e.Context(), l)
		e.waiting(one)
		must(e.T, b.Release(blocker))
		first, second := e.granted(one), e.granted(two)
		equal(e.T, "depth", leaselock.Depth(first), 2)
		e.busy(a.lock(leaselock.WithSharedCount()), "a")

		must(e.T, l.Renew(e.Context()))
		must(e.T, l.Release(e.Context()))
		e.busy(b, "a")
		must(e.T, l.Release(e.Context()))
		wantErr(e.T, first.Err(), context.Canceled)
		wantErr(e.T, second.Err(), context.Canceled)
		wantErr(e.T, l.Release(e.Context()), leaselock.ErrNotHeld)

		next := e.acquire(e.Context(), l)
		wantErr(e.T, l.Release(first), leaselock.ErrNotHeld) // A past hold's context cannot end this one.
		equal(e.T, "depth", leaselock.Depth(next), 1)
	})
}

func TestReentryAndRenewMoveRenewTime(t *testing.T) {
	conformance(t, func(e *env) {
		l := e.peer("a").lock(leaselock.WithoutKeepAlive(), leaselock.WithTTL(time.Hour))
		held := e.acquire(e.Context(), l)
		first := e.lease().Spec
		e.acquire(held, l)
		second := e.lease().Spec
		must(e.T, l.Renew(held))
		third := e.lease().Spec
		equal(e.T, "renewTime rises",
			first.RenewTime.Before(second.RenewTime) && second.RenewTime.Before(third.RenewTime), true)
		sameTime(e.T, "acquireTime", third.AcquireTime.Time, first.AcquireTime.Time)
		equal(e.T, "depth", leaselock.Depth(held), 2)
	})
}

func TestRenewBelowSkipsTheWrite(t *testing.T) {
	everywhere(t, func(e *env) {
		l := e.peer("a").lock(leaselock.WithTTL(time.Minute), leaselock.WithRenewBelow(57*time.Second))
		held := e.acquire(e.Context(), l)
		e.untouched(func() { e.acquire(held, l) })
		before := e.lease().Spec.RenewTime
		time.Sleep(3 * time.Second)
		e.acquire(held, l)
		equal(e.T, "renewed", before.Before(e.lease().Spec.RenewTime), true)
	})
}

func TestAFailedReentryLeavesTheCount(t *testing.T) {
	e := onServer(t)
	a := e.peer("a")
	l := a.lock(leaselock.WithTTL(time.Minute))
	held := e.acquire(e.Context(), l)
	before := a.tap.Count()
	e.acquire(held, l)
	equal(t, "requests for a re-entry", a.tap.Count()-before, 1)

	a.tap.Set(unreachable)
	ctx, err := l.Acquire(held)
	equal(t, "re-entry failed", err != nil, true)
	equal(t, "the returned context", ctx, held)
	equal(t, "depth", leaselock.Depth(held), 2)
	a.tap.Set(nil)
	must(t, l.Release(held))
	must(t, l.Release(held))
}
