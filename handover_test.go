package leaselock_test

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// lineUp has a hold the lock, and each waiter queue behind it. It returns the function that releases a's hold,
// which has seen them all.
func (e *env) lineUp(ctx context.Context, waiters ...*peer) (release func(), attempts []*attempt) {
	e.Helper()
	l := e.peer("a").lock()
	held := e.acquire(e.Context(), l)
	for i, p := range waiters {
		attempts = append(attempts, e.start(ctx, p.lock()))
		synctest.Wait()
		equal(e.T, "waiters", len(e.peer("observer").inspect().Waiters), i+1)
	}
	must(e.T, l.Renew(held))
	return func() { must(e.T, l.Release(held)) }, attempts
}

func TestAHandedHoldIsAsStrongAsAny(t *testing.T) {
	inMemory(t, func(e *env) {
		b := e.peer("b", leaselock.WithTTL(30*time.Second))
		joined := time.Now()
		release, waiting := e.lineUp(e.Context(), b)
		time.Sleep(500 * time.Millisecond)
		before := e.lease().ResourceVersion
		release()
		held := e.granted(waiting[0])
		equal(e.T, "its writes", b.tap.Writes(), 1)
		equal(e.T, "its TTL", *e.lease().Spec.LeaseDurationSeconds, 30)
		equal(e.T, "its token", fmt.Sprint(token(held)-1), before)
		b.tap.Set(unreachable)
		e.lost(held)
		equal(e.T, "time from its join to its loss", time.Since(joined), 25*time.Second)
	})
}

func TestAHandOverIsConfirmedWhenItProvesTooLittle(t *testing.T) {
	for name, opts := range map[string][]leaselock.Option{
		"little time is left": {leaselock.WithTTL(3 * time.Second)},
		"it has metadata":     {leaselock.WithLabels(map[string]string{"k": "v"})},
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				b := e.peer("b", opts...)
				release, waiting := e.lineUp(e.Context(), b)
				time.Sleep(900 * time.Millisecond)
				release()
				e.granted(waiting[0])
				equal(e.T, "its writes", b.tap.Writes(), 2)
				equal(e.T, "transitions", *e.lease().Spec.LeaseTransitions, 1)
			})
		})
	}
}

func TestWhatDeadWaitersCost(t *testing.T) {
	for name, c := range map[string]struct {
		dead                  int
		since, least, longest time.Duration
	}{
		"one, just now":   {1, 0, 15 * time.Second, 15 * time.Second},
		"eight, just now": {8, 0, 15 * time.Second, 18 * time.Second},
		"one, long ago":   {1, 2 * time.Second, 0, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				ctx, cancel := context.WithCancel(e.Context())
				defer cancel()
				var dead []*peer
				for range c.dead {
					dead = append(dead, e.peer("dead"))
				}
				release, _ := e.lineUp(ctx, dead...)
				next := e.start(e.Context(), e.peer("next").lock())
				synctest.Wait()
				for _, p := range dead {
					p.tap.Set(unreachable)
				}
				cancel()
				time.Sleep(c.since)
				release()
				start := time.Now()
				e.granted(next)
				between(e.T, "the wait", time.Since(start), c.least, c.longest)
				time.Sleep(5 * time.Second)
			})
		})
	}
}

func TestAWaiterThatLeavesPassesOnAGrantThatCrossed(t *testing.T) {
	inMemory(t, func(e *env) {
		ctx, cancel := context.WithCancel(e.Context())
		b := e.peer("b")
		release, waiting := e.lineUp(ctx, b)
		next := e.start(e.Context(), e.peer("c").lock())
		synctest.Wait()
		b.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
			release()
			return c.Send()
		})
		start := time.Now()
		cancel()
		e.granted(next)
		between(e.T, "the wait", time.Since(start), 0, 10*time.Millisecond)
		e.await(waiting[0].done, "Acquire")
		wantErr(e.T, waiting[0].err, context.Canceled)
	})
}

func TestAGoroutineThatLeavesPassesOnAGrantThatCrossed(t *testing.T) {
	inMemory(t, func(e *env) {
		ctx, cancel := context.WithCancel(e.Context())
		a := e.peer("a")
		l := a.lock()
		held := e.acquire(e.Context(), l)
		leaver := e.start(ctx, l)
		synctest.Wait()
		a.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
			cancel()
			time.Sleep(100 * time.Millisecond)
			return c.Send()
		})
		must(e.T, l.Release(held))
		e.await(leaver.done, "Acquire")
		wantErr(e.T, leaver.err, context.Canceled)
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestAGoroutineIsNotHandedTheLockPastAProcess(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		held := e.acquire(e.Context(), a.lock())
		var served turns
		served.take(e, "process", e.peer("process").lock()) // The holder has not seen it join.
		synctest.Wait()
		served.take(e, "goroutine", a.lock())
		synctest.Wait()
		must(e.T, a.lock().Release(held))
		served.were(e, "process", "goroutine")
	})
}

func TestAHandOverToASilentWatchIsFoundWithinASecondOrSo(t *testing.T) {
	inMemory(t, func(e *env) {
		b := e.peer("b")
		b.tap.Set(forVerb("watch", testenv.Call.Swallow))
		release, waiting := e.lineUp(e.Context(), b)
		release()
		start := time.Now()
		e.granted(waiting[0])
		between(e.T, "the wait", time.Since(start), 0, 1250*time.Millisecond)
	})
}

func TestABusyLockCostsThreeRequests(t *testing.T) {
	inMemory(t, func(e *env) {
		const clients, rounds = 16, 30
		peers, locks := make([]*peer, clients), make([]*leaselock.Lock, clients)
		for i := range peers {
			peers[i] = e.peer("p")
			peers[i].tap.Set(away(time.Millisecond))
			locks[i] = peers[i].lock()
		}
		e.contend(&section{}, rounds, locks...)
		time.Sleep(time.Second)
		requests := 0
		for _, p := range peers {
			requests += p.tap.Count()
		}
		atMost(e.T, "requests for each acquisition", float64(requests)/clients/rounds, 3.3)
	})
}
