package leaselock_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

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

func TestAWaiterIsNotLeftAsleepByALabelThatNobodyClears(t *testing.T) {
	inMemory(t, func(e *env) {
		ctx, cancel := context.WithCancel(e.Context())
		first, second := e.peer("first"), e.peer("second")
		e.lineUp(ctx, first, second)
		last := e.start(e.Context(), e.peer("last").lock())
		synctest.Wait()
		cancel()
		e.queued("last")
		slot := 0
		for e.lease().Annotations[slotKey(slot)] != "" {
			slot++
		}
		// So it stands if the waiter that was named has died, and the last release has taken over.
		e.edit(func(l *coordinationv1.Lease) { l.Labels["leaselock/turn"] = fmt.Sprint(slot) })
		time.Sleep(2 * time.Second)
		e.edit(func(l *coordinationv1.Lease) { l.Spec = coordinationv1.LeaseSpec{} })
		start := time.Now()
		e.granted(last)
		equal(e.T, "the wait", time.Since(start), 0)
	})
}

// countedBody counts the bytes of a watch.
type countedBody struct {
	io.ReadCloser
	n *atomic.Int64
}

func (b countedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.n.Add(int64(n))
	return n, err
}

func TestABusyLockCostsThreeRequestsAndFewEvents(t *testing.T) {
	inMemory(t, func(e *env) {
		const clients, rounds = 16, 30
		var watched, size atomic.Int64
		var wg sync.WaitGroup
		peers := make([]*peer, clients)
		for i := range peers {
			peers[i] = e.peer("p")
			peers[i].tap.Set(func(c testenv.Call) (*http.Response, error) {
				resp, err := away(time.Millisecond)(c)
				if err == nil && c.Verb == "watch" {
					resp.Body = countedBody{resp.Body, &watched}
				}
				return resp, err
			})
			wg.Go(func() {
				for range rounds {
					if err := leaselock.Do(e.Context(), peers[i].lock(), func(context.Context) error {
						size.Store(max(size.Load(), int64(e.lease().Size())))
						time.Sleep(2 * time.Millisecond)
						return nil
					}); err != nil {
						e.Error(err)
					}
				}
			})
		}
		wg.Wait()
		time.Sleep(time.Second)
		requests := 0
		for _, p := range peers {
			requests += p.tap.Count()
		}
		each, events := float64(requests)/clients/rounds, float64(watched.Load()/size.Load())/clients/rounds
		if each > 3.3 || events > 6 {
			e.Fatalf("%.1f requests and about %.1f events for each acquisition, want at most 3.3 and 6", each, events)
		}
	})
}
