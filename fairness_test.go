package leaselock_test

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test that nobody waits who need not.

// keepTrying has a caller try l over and over, until stop is called. entered counts its holds.
func (e *env) keepTrying(l leaselock.Locker, each time.Duration, entered *atomic.Int32) (stop func()) {
	ctx, cancel := context.WithCancel(e.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
			if leaselock.TryDo(ctx, l, lasting(each)) == nil {
				entered.Add(1)
			}
		}
	})
	return func() {
		cancel()
		wg.Wait()
	}
}

func TestASlowWaiterIsServedHoweverQuickItsRivals(t *testing.T) {
	kinds := map[string]func(*peer) *leaselock.Lock{
		"exclusive": func(p *peer) *leaselock.Lock { return p.lock() },
		"reader":    func(p *peer) *leaselock.Lock { return p.reader() },
		"permit":    func(p *peer) *leaselock.Lock { return p.semaphore(2) },
	}
	for kind, lockOf := range kinds {
		for _, rivals := range []string{"wait", "try"} {
			for oneWay, limit := range map[time.Duration]time.Duration{
				75 * time.Millisecond: 3 * time.Second, time.Second: time.Minute,
			} {
				t.Run(fmt.Sprint(kind, "/", rivals, "/", oneWay), func(t *testing.T) {
					if testing.Short() && limit == time.Minute {
						t.Skip("its rivals make thousands of requests while it waits")
					}
					inMemory(t, func(e *env) {
						work := max(oneWay/4, 20*time.Millisecond)
						for range 2 {
							near := e.peer("near")
							near.tap.Set(away(time.Millisecond))
							if rivals == "wait" {
								defer e.keepBusy(lockOf(near), work)()
							} else {
								defer e.keepTrying(lockOf(near), work, &atomic.Int32{})()
							}
							time.Sleep(work / 3)
						}
						far := e.peer("far")
						far.tap.Set(away(oneWay))
						must(e.T, leaselock.Do(e.within(limit), lockOf(far), nothing))
						e.Cleanup(func() { time.Sleep(time.Minute) })
					})
				})
			}
		}
	}
}

func TestOneClientsTriesDoNotRaceEachOther(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a", anHour)
		a.tap.Set(away(time.Millisecond))
		l, holds := a.reader(), make([]context.Context, 48)
		together(len(holds), func(i int) {
			var err error
			if holds[i], err = l.TryAcquire(e.Context()); err != nil {
				e.Error(err)
			}
		})
		equal(e.T, "writes", a.tap.Writes(), len(holds))
		for _, held := range holds {
			must(e.T, l.Release(held))
		}

		a.tap.Set(e.hang)
		start := time.Now()
		together(len(holds), func(int) { _ = leaselock.TryDo(e.Context(), l, nothing) })
		atMost(e.T, "the time to fail on a hung server", time.Since(start), 12*time.Second)
		time.Sleep(time.Minute)
	})
}

func TestQueuedReadersEnterOnAWriteEach(t *testing.T) {
	inMemory(t, func(e *env) {
		release := e.blocked()
		var readers []*peer
		var waiting []*attempt
		for range 20 {
			p := e.peer("reader")
			p.tap.Set(away(time.Millisecond))
			readers, waiting = append(readers, p), append(waiting, e.start(e.Context(), p.reader()))
			time.Sleep(100 * time.Millisecond)
		}
		writes := func() (n int) {
			for _, p := range readers {
				n += p.tap.Writes()
			}
			return n
		}
		before := writes()
		release()
		for _, a := range waiting {
			e.granted(a)
		}
		equal(e.T, "writes", writes()-before, len(readers))
	})
}

func TestReadersThatTryHeedAWriterOfFormat1HoweverLongItHasWaited(t *testing.T) {
	inMemory(t, func(e *env) {
		l := e.peer("a").reader()
		held := e.acquire(e.Context(), l)
		e.edit(func(l *coordinationv1.Lease) {
			l.Annotations[slotKey(0)] = fmt.Sprint(time.Now().UnixMicro(), " old_1")
		})
		time.Sleep(70 * time.Second)
		must(e.T, l.Release(held))
		e.busy(l, "old")
		e.busy(e.peer("newcomer").reader(), "old")
		time.Sleep(2 * time.Second) // It is dead after all.
		must(e.T, leaselock.TryDo(e.Context(), e.peer("newcomer").reader(), nothing))
	})
}

func TestAJoinThatLandsLateCostsUnderASecond(t *testing.T) {
	inMemory(t, func(e *env) {
		release, b, c := e.blocked(), e.peer("b"), e.peer("c").lock()
		late := make(chan testenv.Call, 1)
		// So that the Lease has had a queue.
		e.start(e.Context(), e.peer("first").lock(leaselock.WithAcquireTimeout(time.Millisecond)))
		time.Sleep(time.Second)
		b.tap.Once("patch", func(call testenv.Call) (*http.Response, error) {
			late <- call
			return unreachable(call)
		})
		var served turns
		served.take(e, "b", b.lock())
		time.Sleep(100 * time.Millisecond)
		release()
		served.were(e, "b")

		held := e.acquire(e.Context(), c)
		(<-late).Land()
		e.queued("b")
		must(e.T, c.Renew(held))
		must(e.T, c.Release(held))
		matches(e.T, "the holder", e.holder(), "^b_")
		start := time.Now()
		e.acquire(e.Context(), e.peer("next").lock())
		atMost(e.T, "the wait", time.Since(start), time.Second)
	})
}

func TestARefreshedEntryIsNotHandedTheLease(t *testing.T) {
	inMemory(t, func(e *env) {
		l := e.peer("a").lock()
		held := e.acquire(e.Context(), l)
		e.edit(func(l *coordinationv1.Lease) {
			l.Annotations[slotKey(0)] = fmt.Sprint(time.Now().Add(-time.Minute).UnixMicro(), " dead_1 ",
				time.Now().UnixMicro(), " 15 0")
		})
		must(e.T, l.Renew(held))
		must(e.T, l.Release(held))
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestAWaiterThatLosesASlowRaceEntersAtOnce(t *testing.T) {
	inMemory(t, func(e *env) {
		e.blocked()()
		b := e.peer("b")
		b.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
			_ = leaselock.Do(e.Context(), e.peer("rival").lock(), lasting(4*time.Second))
			return c.Send()
		})
		start := time.Now()
		e.acquire(e.Context(), b.lock())
		atMost(e.T, "the wait", time.Since(start), 4250*time.Millisecond)
	})
}
