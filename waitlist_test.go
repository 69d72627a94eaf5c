package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

type workQueue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// waitlisted is a real controller with a Waitlist, whose requests the test adds by name.
type waitlisted struct {
	queue workQueue
	log   logBook
	stop  func()
	runs  atomic.Int32 // of Reconcile
}

func (w *waitlisted) add(names ...string) {
	for _, name := range names {
		w.queue.Add(reconcile.Request{NamespacedName: types.NamespacedName{Name: name}})
		synctest.Wait()
	}
}

func (e *env) waitlisted(priorities bool, work func(ctx context.Context, name string) error) *waitlisted {
	e.Helper()
	return e.controller(priorities, 1, work)
}

func (e *env) controller(priorities bool, workers int, work func(ctx context.Context, name string) error) *waitlisted {
	e.Helper()
	w, waits, queues := &waitlisted{}, leaselock.NewWaitlist(), make(chan workQueue)
	c, err := controller.NewUnmanaged("test", controller.Options{
		SkipNameValidation: ptr.To(true), UsePriorityQueue: &priorities, Logger: w.log.logger(),
		MaxConcurrentReconciles: workers,
		Reconciler: waits.Wrap(reconcile.Func(func(
			ctx context.Context, req reconcile.Request,
		) (reconcile.Result, error) {
			w.runs.Add(1)
			return reconcile.Result{}, work(ctx, req.Name)
		})),
	})
	must(e.T, err)
	must(e.T, errors.Join(c.Watch(waits), c.Watch(source.Func(func(_ context.Context, q workQueue) error {
		queues <- q
		return nil
	}))))
	ctx, cancel := context.WithCancel(e.Context())
	go func() { _ = c.Start(ctx) }()
	w.queue, w.stop = <-queues, cancel
	e.Cleanup(func() { time.Sleep(time.Minute) }) // For the work queue's own goroutines to end.
	return w
}

// onceEach returns work that tries l until it has got in, and then succeeds without asking.
func (t *turns) onceEach(l func(name string) leaselock.Locker) func(context.Context, string) error {
	var done sync.Map
	return func(ctx context.Context, name string) error {
		if _, again := done.Load(name); again {
			return nil
		}
		return leaselock.TryDo(ctx, l(name), func(context.Context) error {
			done.Store(name, true)
			t.note(name)
			return nil
		})
	}
}

func always(l leaselock.Locker) func(string) leaselock.Locker {
	return func(string) leaselock.Locker { return l }
}

func bothQueues(t *testing.T, test func(e *env, priorities bool)) {
	t.Helper()
	for _, priorities := range []bool{false, true} {
		t.Run(fmt.Sprint("priorities=", priorities), func(t *testing.T) {
			inVirtualTime(t, func(e *env) { test(e, priorities) })
		})
	}
}

func TestRequestsStandInOneLineWithBlockingWaiters(t *testing.T) {
	bothQueues(t, func(e *env, priorities bool) {
		release, a := e.blocked(), e.peer("controller")
		var served turns
		w := e.waitlisted(priorities, served.onceEach(always(a.lock())))
		served.take(e, "before", e.peer("before").lock())
		e.queued("before")
		w.add("first")
		served.take(e, "after", e.peer("after").lock())
		e.queued("before", "controller", "after")
		w.add("second")
		time.Sleep(5 * time.Minute) // Both ask again meanwhile.
		w.add("second", "first")
		release()
		time.Sleep(time.Second)
		served.were(e, "before", "first", "after", "second")
		equal(e.T, "holder", e.holder(), "")
		equal(e.T, "errors logged", strings.Count(w.log.String(), "Reconciler error"), 0)
	})
}

func TestARequestDoesNotJumpTheLine(t *testing.T) {
	inMemory(t, func(e *env) {
		e.blocked()()
		e.plantWaiters(1)
		var served turns
		e.waitlisted(true, served.onceEach(always(e.peer("a").lock()))).add("request")
		served.were(e)
		time.Sleep(time.Second)
		served.were(e, "request")
	})
}

func TestATurnGoesAheadOfOrdinaryWork(t *testing.T) {
	inMemory(t, func(e *env) {
		release := e.blocked()
		var served turns
		try := served.onceEach(always(e.peer("a").lock()))
		w := e.waitlisted(true, func(ctx context.Context, name string) error {
			if name == "locks" {
				return try(ctx, name)
			}
			time.Sleep(time.Second)
			served.note(name)
			return nil
		})
		w.add("locks", "1", "2", "3")
		release()
		time.Sleep(4 * time.Second)
		served.were(e, "1", "locks", "2", "3")
	})
}

func TestATurnThatNobodyPicksUpIsPassedOn(t *testing.T) {
	bothQueues(t, func(e *env, priorities bool) {
		release := e.blocked()
		var served turns
		try := served.onceEach(always(e.peer("a").lock()))
		w := e.waitlisted(priorities, func(ctx context.Context, name string) error {
			if name == "slow" {
				time.Sleep(time.Minute)
				return nil
			}
			return try(ctx, name)
		})
		w.add("request", "slow")
		served.take(e, "blocking", e.peer("b").lock())
		e.queued("a", "b")
		release()
		time.Sleep(5*time.Second + time.Millisecond)
		equal(e.T, "served", served.String(), "blocking")
		time.Sleep(time.Minute)
		served.were(e, "blocking", "request")
	})
}

func TestDeletedObjectsDelayNobody(t *testing.T) {
	bothQueues(t, func(e *env, priorities bool) {
		release := e.blocked()
		var served turns
		var deleted atomic.Bool
		try := served.onceEach(always(e.peer("a").lock()))
		w := e.waitlisted(priorities, func(ctx context.Context, name string) error {
			if deleted.Load() && name != "kept" {
				return nil
			}
			return try(ctx, name)
		})
		w.add("noticed", "unnoticed", "kept")
		deleted.Store(true)
		w.add("noticed")
		release()
		time.Sleep(100 * time.Millisecond)
		served.were(e, "kept")
	})
}

func TestAClaimWaitsOnTheList(t *testing.T) {
	for name, opts := range map[string][]leaselock.Option{
		"exclusive": {leaselock.WithoutExpiry()}, "share": {leaselock.WithoutExpiry(), leaselock.WithLimit(1)},
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, func(e *env) {
				release, a := e.blocked(), e.peer("a")
				w := e.waitlisted(true, func(ctx context.Context, name string) error {
					if name == "slow" {
						time.Sleep(time.Second)
						return nil
					}
					_, err := a.Claim(ctx, e.key, name, opts...)
					return err
				})
				claimant := func() string {
					s := a.inspect()
					return append(s.Shares, s)[0].Holder
				}
				w.add("m0", "m1", "m2", "slow")
				release()
				synctest.Wait()
				equal(e.T, "the turn's holder", claimant(), "m0") // A crash now would leave only a short Lock.
				equal(e.T, "the turn's TTL", *e.lease().Spec.LeaseDurationSeconds, 15)
				for _, name := range []string{"m0", "m1"} {
					time.Sleep(time.Second + time.Millisecond)
					w.add(name) // Its own Claim is renewed, whoever waits.
					equal(e.T, "the claimant", claimant(), name)
					must(e.T, a.unclaim(name))
				}
				time.Sleep(time.Second)
				equal(e.T, "the claimant", claimant(), "m2")
			})
		})
	}
}

func TestAllIsServedOnTheListThoughNeverAreBothFree(t *testing.T) {
	inMemory(t, func(e *env) {
		ctx, stop := context.WithCancel(e.Context())
		defer stop()
		for _, name := range []string{"x", "x", "y", "y"} {
			l := e.peer("busy").lockOn(name)
			go func() {
				for ctx.Err() == nil {
					_ = leaselock.Do(ctx, l, func(context.Context) error {
						time.Sleep(7 * time.Second)
						return nil
					})
				}
			}()
			time.Sleep(time.Second)
		}
		a := e.peer("a")
		var served turns
		e.waitlisted(true, served.onceEach(always(leaselock.All(a.lockOn("y"), a.lockOn("x"))))).add("both")
		time.Sleep(30 * time.Second)
		served.were(e, "both")
	})
}

func TestPermitsOnTheListAreUsedTogether(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		release, a := e.blocked(), e.peer("a")
		w := e.waitlisted(true, func(ctx context.Context, name string) error {
			_, err := a.Claim(ctx, e.key, name, anHour, leaselock.WithLimit(3))
			return err
		})
		w.add("n0", "n1", "n2", "n3")
		release()
		time.Sleep(time.Second)
		equal(e.T, "shares", len(strings.Fields(e.shares())), 3)
		equal(e.T, "the last has one", strings.Contains(e.shares(), "n3"), false)
	})
}

// The priority queue is left out: stopped with a request ready, it can leave a goroutine of its own.
func TestAStoppedControllerGivesUpEverything(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		a := e.peer("a")
		e.at("place").blocked()
		release := e.at("turn").blocked()
		w := e.waitlisted(false, func(ctx context.Context, name string) error {
			if name == "slow" {
				<-ctx.Done()
				return nil
			}
			return leaselock.TryDo(ctx, a.lockOn(name), nothing)
		})
		w.add("place", "turn", "slow")
		release()
		synctest.Wait()
		w.stop()
		time.Sleep(100 * time.Millisecond)
		equal(e.T, "holder", e.at("turn").holder(), "")
		equal(e.T, "waiters", len(e.at("place").peer("b").inspect().Waiters), 0)
	})
}

func TestWrapQuietsOnlyARefusalThatHasAPlace(t *testing.T) {
	inMemory(t, func(e *env) {
		e.blocked()
		waits, a, boom := leaselock.NewWaitlist(), e.peer("a"), errors.New("boom")
		run := func(change func(refusal error) error) (reconcile.Result, error) {
			return waits.Wrap(reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
				return reconcile.Result{}, change(leaselock.TryDo(ctx, a.lock(), nothing))
			})).Reconcile(e.Context(), reconcile.Request{})
		}
		wrapped := func(err error) error { return fmt.Errorf("allocate: %w", err) }
		_, err := run(wrapped)
		wantAPI(e.T, err, isInvalid, "WatchesRawSource")

		queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[reconcile.Request]())
		defer queue.ShutDown()
		must(e.T, waits.Start(e.Context(), queue))
		wantAPI(e.T, waits.Start(e.Context(), queue), isInvalid, "one for each controller")
		_, err = waits.Wrap(nil).Reconcile(e.Context(), reconcile.Request{})
		wantAPI(e.T, err, isInvalid, "nil")

		result, err := run(wrapped)
		must(e.T, err)
		between(e.T, "RequeueAfter", result.RequeueAfter, 10*time.Second, time.Minute)
		_, err = run(func(err error) error { return errors.Join(err, boom) })
		wantErr(e.T, err, boom, leaselock.ErrHeld)
		_, err = run(func(error) error { return &leaselock.HeldError{} })
		wantErr(e.T, err, leaselock.ErrHeld)
	})
}

func TestAPlaceThatFailsTellsItsRequest(t *testing.T) {
	inMemory(t, func(e *env) {
		e.blocked()
		a := e.peer("a")
		a.tap.Set(forVerb("patch", forbid))
		w := e.waitlisted(true, func(ctx context.Context, _ string) error {
			return leaselock.TryDo(ctx, a.lock(), nothing)
		})
		w.add("request")
		w.stop()
		says(e.T, "the controller's log", w.log.String(), "needs the verb")
	})
}

func TestAWaitlistUnderARealManager(t *testing.T) {
	for _, priorities := range []bool{false, true} {
		t.Run(fmt.Sprint("priorities=", priorities), func(t *testing.T) {
			e := onServer(t)
			release, releaseClaim := e.blocked(), e.at("claimed").blocked()
			a := e.peerAs(e.plane.User(t, e.key.Namespace, testenv.LeaseRule(documentedVerbs(t)["Lock"]...)),
				"controller")
			var served turns
			try := served.onceEach(always(a.lock()))
			waits, mgr := leaselock.NewWaitlist(), e.manager(e.plane.Config(), manager.Options{})
			must(t, builder.ControllerManagedBy(mgr).For(&corev1.ConfigMap{}).WatchesRawSource(waits).
				WithOptions(controller.Options{UsePriorityQueue: &priorities}).
				Complete(waits.Wrap(reconcile.Func(func(
					ctx context.Context, req reconcile.Request,
				) (_ reconcile.Result, err error) {
					if err = mgr.GetClient().Get(ctx, req.NamespacedName, &corev1.ConfigMap{}); err != nil {
						return reconcile.Result{}, client.IgnoreNotFound(err)
					}
					if req.Name == "claims" {
						_, err = a.Claim(ctx, e.at("claimed").key, req.Name, anHour)
						return reconcile.Result{}, err
					}
					return reconcile.Result{}, try(ctx, req.Name)
				}))))
			stop := e.run(mgr)
			for _, name := range []string{"deleted", "first", "second", "claims"} {
				must(t, e.ctrl.Create(e.Context(), configMap(e.key.Namespace, name)))
			}
			e.at("claimed").queued("claims") // So the one worker has waited for none of them.
			must(t, e.ctrl.Delete(e.Context(), configMap(e.key.Namespace, "deleted")))
			testenv.Eventually(t, "the cache to see the deletion", func() bool {
				return mgr.GetClient().Get(e.Context(), client.ObjectKey{Namespace: e.key.Namespace, Name: "deleted"},
					&corev1.ConfigMap{}) != nil
			})
			release()
			releaseClaim()
			// That is well before the requeue, which is a minute away, so it was their turn that brought them back.
			testenv.Eventually(t, "all to be served", func() bool {
				return len(strings.Fields(served.String())) == 2 && e.at("claimed").holder() == "claims"
			})
			served.were(e, "first", "second")

			e.blocked()
			must(t, e.ctrl.Create(e.Context(), configMap(e.key.Namespace, "late")))
			e.queued("controller")
			stop()
			e.queued()
		})
	}
}
