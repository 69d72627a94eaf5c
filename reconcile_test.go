package leaselock_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test a Waitlist under reconciles that are more than one call.

type program = func(ctx context.Context, name string) error

// inMemoryWithBothQueues runs test once with each kind of work queue.
func inMemoryWithBothQueues(t *testing.T, test func(e *env, priorities bool)) {
	t.Helper()
	for _, priorities := range []bool{false, true} {
		t.Run(fmt.Sprint("priorities=", priorities), func(t *testing.T) {
			inMemory(t, func(e *env) { test(e, priorities) })
		})
	}
}

// untilDone runs p for each request until it has succeeded, and notes that.
func (t *turns) untilDone(p program) program {
	var done sync.Map
	return func(ctx context.Context, name string) error {
		if _, again := done.Load(name); again {
			return nil
		}
		err := p(ctx, name)
		if err == nil {
			done.Store(name, true)
			t.note(name)
		}
		return err
	}
}

func (t *turns) count() int { return len(strings.Fields(t.String())) }

func lasting(d time.Duration) func(context.Context) error {
	return func(context.Context) error {
		time.Sleep(d)
		return nil
	}
}

func inSequence(lockers ...leaselock.Locker) program {
	return func(ctx context.Context, _ string) error {
		for _, l := range lockers {
			if err := leaselock.TryDo(ctx, l, lasting(10*time.Millisecond)); err != nil {
				return err
			}
		}
		return nil
	}
}

func nested(lockers ...leaselock.Locker) program {
	return func(ctx context.Context, name string) error {
		if len(lockers) == 0 {
			return lasting(10 * time.Millisecond)(ctx)
		}
		return leaselock.TryDo(ctx, lockers[0], func(ctx context.Context) error {
			return nested(lockers[1:]...)(ctx, name)
		})
	}
}

func numbered(n int) (names []string) {
	for i := range n {
		names = append(names, fmt.Sprint("r", i))
	}
	return names
}

// keepBusy has a blocking caller take l over and over, until stop is called.
func (e *env) keepBusy(l leaselock.Locker, each time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(e.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		for ctx.Err() == nil {
			_ = leaselock.Do(ctx, l, lasting(each))
		}
	})
	return func() {
		cancel()
		wg.Wait()
	}
}

func TestEveryReconcileGetsToItsEnd(t *testing.T) {
	claimBriefly := func(p *peer, then program) program {
		return func(ctx context.Context, name string) error {
			if _, err := p.Claim(ctx, p.e.key, name, anHour); err != nil {
				return err
			}
			return cmp.Or(p.Unclaim(ctx, p.e.key, name), then(ctx, name))
		}
	}
	for name, build := range map[string]func(a *peer) program{
		"one key twice":       func(a *peer) program { return inSequence(a.lock(), a.lock()) },
		"twice, long TTL":     func(a *peer) program { return inSequence(a.lock(anHour), a.lock(anHour)) },
		"read, then write":    func(a *peer) program { return inSequence(a.reader(), a.lock()) },
		"write, then read":    func(a *peer) program { return inSequence(a.lock(), a.reader()) },
		"there and back":      func(a *peer) program { return inSequence(a.lock(), a.lockOn("z"), a.lock()) },
		"two keys, downwards": func(a *peer) program { return inSequence(a.lockOn("z"), a.lock()) },
		"nested":              func(a *peer) program { return nested(a.lock(), a.lockOn("z")) },
		"All, then one": func(a *peer) program {
			return inSequence(leaselock.All(a.lock(), a.lockOn("z")), a.lock())
		},
		"Claim, then Lock": func(a *peer) program { return claimBriefly(a, inSequence(a.lock())) },
	} {
		for _, workers := range []int{1, 4} {
			t.Run(fmt.Sprint(name, "/", workers), func(t *testing.T) {
				inMemory(t, func(e *env) {
					const requests = 8
					b := e.peer("b")
					defer e.keepBusy(e.peer("c").lock(), 10*time.Millisecond)()
					defer e.keepBusy(leaselock.All(b.lock(), b.lockOn("z")), 10*time.Millisecond)()
					var finished turns
					w := e.controller(true, workers, finished.untilDone(build(e.peer("a"))))
					w.add(numbered(requests)...)
					for start := time.Now(); finished.count() < requests; time.Sleep(10 * time.Millisecond) {
						atMost(e.T, "the time taken", time.Since(start), 4*time.Second)
					}
					atMost(e.T, "reconciles", int(w.runs.Load()), requests*6)
				})
			})
		}
	}
}

func TestEachSectionOfAReconcileHasItsOwnTokenAndTerms(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		release, a := e.blocked(), e.peer("a")
		var s section
		var finished turns
		e.waitlisted(true, finished.untilDone(func(ctx context.Context, _ string) error {
			err := leaselock.TryDo(ctx, a.reader(), func(ctx context.Context) error {
				if _, isShare := a.reader().Slot(ctx); !isShare || !isInvalid(leaselock.TryDo(ctx, a.lock(), nothing)) {
					e.Error("the read lock does not act as a share")
				}
				return s.run(ctx)
			})
			if err != nil {
				return err
			}
			return leaselock.TryDo(ctx, a.lock(), s.run)
		})).add("r0", "r1", "r2")
		release()
		time.Sleep(time.Second)
		equal(e.T, "finished", finished.count(), 3)
	})
}

func TestOneSectionPassesTheLockOnAtItsRelease(t *testing.T) {
	inMemory(t, func(e *env) {
		release, l := e.blocked(), e.peer("a").lock()
		e.waitlisted(true, func(ctx context.Context, _ string) error {
			err := leaselock.TryDo(ctx, l, nothing)
			if err == nil {
				time.Sleep(3 * time.Second)
			}
			return err
		}).add("request")
		next := e.start(e.Context(), e.peer("b").lock())
		e.queued("a", "b")
		release()
		start := time.Now()
		e.granted(next)
		equal(e.T, "the wait", time.Since(start), 0)
	})
}

func TestARenewalSpendsNoTurn(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		a, two := e.peer("a"), leaselock.WithLimit(2)
		a.claim("m1", anHour, two)
		a.claim("other", anHour, two)
		e.waitlisted(true, func(ctx context.Context, _ string) error {
			_, renewErr := a.Claim(ctx, e.key, "m1", anHour, two)
			_, err := a.Claim(ctx, e.key, "m2", anHour, two)
			return cmp.Or(renewErr, err)
		}).add("request")
		e.start(e.Context(), e.peer("later").semaphore(2))
		e.queued("m2", "later")
		must(e.T, a.unclaim("other"))
		time.Sleep(100 * time.Millisecond)
		equal(e.T, "shares", e.shares(), "m1:0 m2:1")
	})
}

func TestARequestWaitsOnlyForWhatItStillWants(t *testing.T) {
	inMemory(t, func(e *env) {
		e.at("x").blocked()
		e.at("y").blocked()
		a := e.peer("a")
		var wanted atomic.Pointer[leaselock.Lock]
		wanted.Store(a.lockOn("x"))
		w := e.waitlisted(true, func(ctx context.Context, _ string) error {
			return leaselock.TryDo(ctx, wanted.Load(), nothing)
		})
		w.add("request")
		e.at("x").queued("a")
		wanted.Store(a.lockOn("y"))
		w.add("request")
		e.at("x").queued()
		e.at("y").queued("a")
	})
}

func TestRequestsThatFailInsideTheLockBackOff(t *testing.T) {
	inMemoryWithBothQueues(t, func(e *env, priorities bool) {
		l := e.peer("a").lock()
		var entries atomic.Int32
		w := e.controller(priorities, 4, func(ctx context.Context, _ string) error {
			return leaselock.TryDo(ctx, l, func(context.Context) error {
				entries.Add(1)
				time.Sleep(50 * time.Millisecond)
				return errors.New("boom")
			})
		})
		w.add(numbered(5)...)
		time.Sleep(10 * time.Second)
		before := entries.Load()
		time.Sleep(5 * time.Second)
		atMost(e.T, "entries in seconds 10 to 15", entries.Load()-before, 7)
		equal(e.T, "errors logged", strings.Count(w.log.String(), "Reconciler error"), int(entries.Load()))
	})
}

func TestARefusalNeitherResetsNorAdvancesTheBackOff(t *testing.T) {
	inMemoryWithBothQueues(t, func(e *env, priorities bool) {
		l := e.peer("a").lock()
		failures := make(chan time.Time, 100)
		e.waitlisted(priorities, func(ctx context.Context, _ string) error {
			return leaselock.TryDo(ctx, l, func(context.Context) error {
				failures <- time.Now()
				return errors.New("boom")
			})
		}).add("request")
		for range 8 {
			<-failures
		}
		release := e.blocked()
		time.Sleep(2 * time.Minute) // It is refused many times.
		release()
		ninth, tenth := <-failures, <-failures
		equal(e.T, "the pause after the ninth failure", tenth.Sub(ninth), 5*time.Millisecond<<8)
	})
}

func TestAFailingRequestThatChangesItsMindKeepsItsBackOffAndNotItsPlace(t *testing.T) {
	inMemoryWithBothQueues(t, func(e *env, priorities bool) {
		a := e.peer("a")
		var wanted atomic.Pointer[leaselock.Lock]
		wanted.Store(a.lock())
		failures := make(chan time.Time, 100)
		w := e.waitlisted(priorities, func(ctx context.Context, _ string) error {
			return leaselock.TryDo(ctx, wanted.Load(), func(context.Context) error {
				failures <- time.Now()
				return errors.New("boom")
			})
		})
		w.add("request")
		for range 8 {
			<-failures
		}
		e.blocked()
		time.Sleep(time.Second)
		e.queued("a")

		wanted.Store(a.lockOn("other"))
		w.add("request")
		e.queued()
		time.Sleep(time.Second)
		atMost(e.T, "failures in the next second", len(failures), 2)
	})
}

func TestATerminalErrorIsNotRequeued(t *testing.T) {
	inMemoryWithBothQueues(t, func(e *env, priorities bool) {
		release, l := e.blocked(), e.peer("a").lock()
		w := e.waitlisted(priorities, func(ctx context.Context, _ string) error {
			return reconcile.TerminalError(leaselock.TryDo(ctx, l, nothing))
		})
		w.add("request")
		e.queued()
		release()
		time.Sleep(5 * time.Minute)
		equal(e.T, "reconciles", w.runs.Load(), 1)
	})
}

func TestAllWaitsForTheClusterThatRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		east, west := fakes["SimpleClientset"](t), fakes["SimpleClientset"](t)
		release := west.blocked()
		var served turns
		w := east.waitlisted(true, served.onceEach(always(leaselock.All(east.peer("a").lock(), west.peer("a").lock()))))
		w.add("request")
		time.Sleep(5 * time.Second)
		equal(t, "reconciles while it waits", w.runs.Load(), 1)
		release()
		synctest.Wait()
		served.were(east, "request")
	})
}

func TestAllOfOneLeaseThroughTwoClientsDoesNotWaitForItself(t *testing.T) {
	inMemory(t, func(e *env) {
		release := e.blocked()
		var served turns
		e.waitlisted(true, served.onceEach(always(leaselock.All(e.peer("a").lock(), e.peer("b").lock())))).
			add("request")
		release()
		synctest.Wait()
		served.were(e, "request")
	})
}

func TestAllGivesEarlierKeysBackAndThenWaitsForTheBusyOne(t *testing.T) {
	for name, limit := range map[string]leaselock.Option{
		"WithMaxHold":        leaselock.WithMaxHold(2 * time.Second),
		"WithAcquireTimeout": leaselock.WithAcquireTimeout(2 * time.Second),
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				release, a := e.at("y").blocked(), e.peer("a", limit)
				var served turns
				e.waitlisted(true, served.onceEach(always(leaselock.All(a.lockOn("x"), a.lockOn("y"))))).add("both")
				time.Sleep(time.Second)
				equal(e.T, "the holder of x at first", e.at("x").peer("b").inspect().Holder, "a")
				for range 20 {
					time.Sleep(7 * time.Second)
					equal(e.T, "the holder of x", e.at("x").holder(), "")
				}
				release()
				synctest.Wait()
				served.were(e, "both")
			})
		})
	}
}

func TestAllKeepsAKeyToItsOwnLimitThoughOnALaterStepsTerms(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		all := leaselock.All(a.reader(leaselock.WithMaxHold(2*time.Second)), a.lockOn("zone"))
		var failed atomic.Bool
		e.waitlisted(true, func(ctx context.Context, name string) error {
			err := inSequence(all, a.lock())(ctx, name)
			if err != nil || failed.Swap(true) {
				return err
			}
			e.at("zone").blocked()
			return errors.New("the Waitlist now knows both steps")
		}).add("request")
		time.Sleep(time.Second)
		equal(e.T, "the holder at first", e.peer("b").inspect().Holder, "a")
		time.Sleep(2 * time.Second)
		equal(e.T, "the holder", e.holder(), "")
	})
}

func TestAReconcileThatWaitsLongForASecondKeyIsToldToUseAll(t *testing.T) {
	inMemory(t, func(e *env) {
		var log logBook
		a := e.peer("a", leaselock.WithLogger(log.logger()))
		defer e.keepBusy(e.peer("b").lockOn("x"), 1100*time.Millisecond)() // It is never free just when y is.
		defer e.keepBusy(e.peer("b").lockOn("y"), 20*time.Second)()
		defer e.keepBusy(e.peer("c").lockOn("y"), 20*time.Second)()
		synctest.Wait()
		var finished turns
		e.waitlisted(true, finished.untilDone(nested(a.lockOn("x"), a.lockOn("y")))).add("request")
		time.Sleep(2 * time.Minute)
		says(e.T, "the log", log.String(), "use All", "request")
		finished.were(e, "request")
	})
}

func TestRequestsThatNestInDifferentOrdersFinishBehindLongHolds(t *testing.T) {
	inMemory(t, func(e *env) {
		orders := []string{"xyz", "xzy", "yxz", "yzx", "zxy", "zyx"}
		var finished turns
		for _, order := range orders {
			p := e.peer(order, leaselock.WithTTL(3*time.Second))
			var locks []leaselock.Locker
			for _, key := range order {
				locks = append(locks, p.lockOn(string(key)))
			}
			e.waitlisted(true, finished.untilDone(nested(locks...))).add(order+"1", order+"2")
		}
		for i, key := range "xyz" {
			defer e.keepBusy(e.peer("b").lockOn(string(key)), time.Duration(1100+170*i)*time.Millisecond)()
		}
		for start := time.Now(); finished.count() < 2*len(orders); time.Sleep(time.Second) {
			atMost(e.T, "the time taken", time.Since(start), 3*time.Minute)
		}
	})
}

func TestIdleTurnsDoNotFillASemaphore(t *testing.T) {
	inMemory(t, func(e *env) {
		release, l := e.blocked(), e.peer("a").reader()
		var finished turns
		e.waitlisted(true, finished.untilDone(func(ctx context.Context, _ string) error {
			return leaselock.TryDo(ctx, l, lasting(50*time.Millisecond))
		})).add(numbered(100)...)
		release()
		time.Sleep(time.Second)
		atMost(e.T, "shares", len(strings.Fields(e.shares())), 2)
		time.Sleep(4*time.Second + time.Millisecond)
		equal(e.T, "finished", finished.count(), 100)
	})
}

func TestOnlyTheReconcileForATurnHasItsPriority(t *testing.T) {
	inMemory(t, func(e *env) {
		release, l := e.blocked(), e.peer("a").lock()
		waits, queue := leaselock.NewWaitlist(), priorityqueue.New[reconcile.Request]("")
		defer queue.ShutDown()
		must(e.T, waits.Start(e.Context(), queue))
		r := waits.Wrap(reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
			return reconcile.Result{RequeueAfter: time.Hour}, leaselock.TryDo(ctx, l, nothing)
		}))
		run := func() *int {
			result, err := r.Reconcile(e.Context(), reconcile.Request{})
			must(e.T, err)
			return result.Priority
		}
		equal(e.T, "the priority after a refusal", run(), nil)
		release()
		time.Sleep(time.Minute) // The turn lapses.
		_, priority, _ := queue.GetWithPriority()
		above(e.T, "the turn's priority", priority, 0)
		equal(e.T, "the priority after the turn", ptr.Deref(run(), priority), 0)
		equal(e.T, "the priority later", run(), nil)
	})
}

func TestWaitingDoesNotLetAClaimLapse(t *testing.T) {
	inMemoryWithBothQueues(t, func(e *env, priorities bool) {
		e.blocked()
		a, zone := e.peer("a"), e.at("zone")
		e.waitlisted(priorities, func(ctx context.Context, name string) error {
			_, zoneErr := a.Claim(ctx, zone.key, name, leaselock.WithTTL(30*time.Second))
			_, err := a.Claim(ctx, e.key, name, anHour)
			return cmp.Or(zoneErr, err)
		}).add("node")
		acquired := zone.lease().Spec.AcquireTime.Time
		time.Sleep(5 * time.Minute)
		sameTime(e.T, "the zone's acquireTime", zone.lease().Spec.AcquireTime.Time, acquired)
	})
}

func TestATakeoverServesTheFirstInLine(t *testing.T) {
	for _, newcomer := range []string{"on the Waitlist", "elsewhere"} {
		for _, limit := range [][]leaselock.Option{nil, {leaselock.WithLimit(1)}} {
			t.Run(fmt.Sprint(newcomer, len(limit)), func(t *testing.T) {
				inMemory(t, func(e *env) {
					a, opts := e.peer("a"), append(slices.Clone(limit), anHour)
					a.claim("gone", opts...)
					takingOver := append(slices.Clone(opts), takeOverFrom("gone"))
					w := e.waitlisted(true, func(ctx context.Context, name string) error {
						_, err := a.Claim(ctx, e.key, name,
							map[bool][]leaselock.Option{false: opts, true: takingOver}[name == "new"]...)
						return err
					})
					w.add("w1", "w2")
					e.queued("w1")
					if newcomer == "elsewhere" {
						wantHeld(e.T, e.peer("b").tryClaim("new", takingOver...), "w1")
					} else {
						w.add("new")
					}
					time.Sleep(time.Second)
					s := a.inspect()
					equal(e.T, "the holder", append(s.Shares, s)[0].Holder, "w1")
				})
			})
		}
	}
}

func TestWaitsOnTheListShowInTheMetrics(t *testing.T) {
	inMemory(t, func(e *env) {
		registry, release := prometheus.NewRegistry(), e.blocked()
		var served turns
		e.waitlisted(true, served.onceEach(always(e.peer("a", leaselock.WithMetrics(registry)).lock()))).add("r0", "r1")
		time.Sleep(2 * time.Second)
		equal(e.T, "waiters", gather(e.T, registry)["waiters"], 2)
		equal(e.T, "the longest wait", gather(e.T, registry)["longest_wait_seconds"], 2)
		release()
		synctest.Wait()
		equal(e.T, "waiters afterwards", gather(e.T, registry)["waiters"], 0)
		equal(e.T, "seconds of waiting", gather(e.T, registry)["wait_seconds"], 4)
	})
}

func TestATurnCostsNoMoreRequestsThanABlockingWait(t *testing.T) {
	requests := func(waitlisted bool) (n int) {
		inMemory(t, func(e *env) {
			release, a := e.blocked(), e.peer("a")
			var served turns
			w := e.waitlisted(true, served.onceEach(always(a.lock())))
			for _, name := range numbered(10) {
				if waitlisted {
					w.add(name)
				} else {
					served.take(e, name, a.lock())
					synctest.Wait()
				}
			}
			release()
			time.Sleep(time.Second)
			served.were(e, numbered(10)...)
			n = a.tap.Count()
		})
		return n
	}
	atMost(t, "requests", requests(true), requests(false))
}

func TestWrapReturnsAFailedReleaseBesideAllsRefusal(t *testing.T) {
	inMemory(t, func(e *env) {
		e.at("y").blocked()
		a := e.peer("a")
		a.tap.Once("get", func(c testenv.Call) (*http.Response, error) {
			a.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
				return c.Fail(apierrors.NewMethodNotSupported(leasesResource, "patch"))
			})
			return c.Send()
		})
		var served turns
		w := e.waitlisted(true, served.onceEach(always(leaselock.All(a.lockOn("x"), a.lockOn("y")))))
		w.add("request")
		says(e.T, "the controller's log", w.log.String(), "release default/x")
	})
}
