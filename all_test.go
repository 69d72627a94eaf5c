package leaselock_test

import (
	"context"
	"testing"
	"time"

	"github.com/leaselock/leaselock"
)

func TestAllsInOppositeOrdersDoNotDeadlock(t *testing.T) {
	everywhere(t, func(e *env) {
		a, b, ctx := e.peer("a"), e.peer("b"), e.within(time.Minute)
		alls := []leaselock.Locker{
			leaselock.All(a.lockOn("x"), a.lockOn("y")), leaselock.All(a.lockOn("y"), b.lockOn("x")),
			leaselock.All(b.lockOn("y"), b.lockOn("x")),
		}
		var s section
		together(len(alls), func(i int) {
			for range 5 {
				if err := leaselock.Do(ctx, alls[i], s.run); err != nil {
					e.Error(err)
				}
			}
		})
		equal(e.T, "entries", s.entries.Load(), 15)
	})
}

func TestAllTakesAllOrNone(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		e.at("y").blocked()
		both := leaselock.All(a.lockOn("y"), e.at("x").peerSharing(a).reader())
		ctx, err := both.TryAcquire(e.Context())
		equal(e.T, "the key in the way", wantHeld(e.T, err, "blocker").Key.Name, "y")
		equal(e.T, "the returned context", ctx, e.Context())
		equal(e.T, "holder of x", e.at("x").holder(), "")

		ctx, cancel := context.WithCancel(e.Context())
		ended := make(chan error)
		go func() { ended <- leaselock.Do(ctx, both, nothing) }()
		e.at("y").queued("a")
		cancel()
		wantErr(e.T, <-ended, context.Canceled)
		equal(e.T, "holder of x", e.at("x").holder(), "")
	})
}

func TestAllsContextCarriesEveryHold(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a", anHour)
		x, y := a.lockOn("x"), e.peer("b").lockOn("y", anHour)
		both := leaselock.All(x, y)
		held, err := both.Acquire(e.Context())
		must(e.T, err)
		for _, l := range []*leaselock.Lock{x, y} {
			must(e.T, leaselock.TryDo(held, l, func(ctx context.Context) error {
				own, _ := l.Token(held)
				equal(e.T, "token", token(ctx), own)
				equal(e.T, "depth", leaselock.Depth(ctx), 2)
				return nil
			}))
		}
		must(e.T, leaselock.TryDo(held, both, nothing))

		e.at("x").steal("thief")
		wantErr(e.T, x.Renew(held), leaselock.ErrLost)
		wantErr(e.T, context.Cause(held), leaselock.ErrLost)
		wantErr(e.T, both.Release(held), leaselock.ErrLost)
		equal(e.T, "holder of y", e.at("y").holder(), "")
	})
}

func TestAllTakesAKeyOnceAndInTheStrongerWay(t *testing.T) {
	everywhere(t, func(e *env) {
		a, b := e.peer("a"), e.peer("b")
		must(e.T, leaselock.Do(e.Context(), leaselock.All(b.reader(), a.reader(), a.lock(), b.lock()),
			func(ctx context.Context) error {
				equal(e.T, "depth", leaselock.Depth(ctx), 1)
				e.busy(e.peer("c").reader(), "a")
				return leaselock.TryDo(ctx, b.lock(), nothing)
			}))
		equal(e.T, "holder", e.holder(), "")
		must(e.T, leaselock.Do(e.Context(), leaselock.All(a.reader(), a.semaphore(2)), func(context.Context) error {
			equal(e.T, "limit", a.inspect().Limit, 2)
			return nil
		}))
	})
}

func TestAllTakesOneKeyInEachOfTwoClusters(t *testing.T) {
	east, west := fakes["Clientset"](t), fakes["Clientset"](t)
	must(t, leaselock.Do(t.Context(), leaselock.All(east.peer("a").lock(), west.peer("a").lock()),
		func(context.Context) error {
			east.busy(east.peer("b").lock(), "a")
			west.busy(west.peer("b").lock(), "a")
			return nil
		}))
	equal(t, "holders", east.holder()+west.holder(), "")
}

func TestAllOfNothingIsInvalid(t *testing.T) {
	l, err := offline(t).NewLock(fakeKey)
	must(t, err)
	for _, bad := range []leaselock.Locker{
		leaselock.All(), leaselock.All(l, nil), leaselock.All(&leaselock.Lock{}), nil,
	} {
		wantAPI(t, leaselock.Do(t.Context(), bad, nothing), isInvalid, "nil")
		wantAPI(t, leaselock.TryDo(t.Context(), bad, nothing), isInvalid, "nil")
	}
	wantAPI(t, leaselock.TryDo(t.Context(), l, nil), isInvalid, "nil")
}

func TestEachLockGivesItsOwnToken(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		outer, inner, shared := a.lockOn("outer"), a.lockOn("inner"), a.lockOn("shared", leaselock.WithSharedCount())
		inOuter := e.acquire(e.Context(), outer)
		inBoth := e.acquire(inOuter, inner)
		got, _ := outer.Token(inBoth)
		equal(e.T, "the outer token", got, token(inOuter))
		_, ok := inner.Token(inOuter)
		equal(e.T, "it has a token for a lock that it does not hold", ok, false)

		want := token(e.acquire(e.Context(), shared))
		got, _ = shared.Token(e.Context())
		equal(e.T, "the shared token", got, want)
		must(e.T, shared.Release(e.Context()))
		_, ok = shared.Token(e.Context())
		equal(e.T, "it has a token after the release", ok, false)
	})
}
