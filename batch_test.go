package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

const batchTime = 250 * time.Millisecond

var batching = leaselock.WithBatching(batchTime)

func TestHoldsInABatchMakeNoRequests(t *testing.T) {
	for name, do := range map[string]func(context.Context, leaselock.Locker, func(context.Context) error) error{
		"Do": leaselock.Do, "TryDo": leaselock.TryDo,
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				a := e.peer("a")
				for range 100 {
					must(e.T, do(e.Context(), a.lock(batching), lasting(10*time.Millisecond)))
				}
				equal(e.T, "writes for four batches", a.tap.Writes(), 8)
			})
		})
	}
}

func TestABatchServesBlockingCallersAndAWaitlistInOrder(t *testing.T) {
	for _, ttl := range []time.Duration{15 * time.Second, time.Minute} {
		inMemory(t, func(e *env) {
			release, a := e.blocked(), e.peer("a", leaselock.WithTTL(ttl))
			var served turns
			w := e.controller(true, 4, served.onceEach(always(a.lock(batching))))
			for i, name := range numbered(20) {
				if i%3 == 1 {
					served.take(e, name, a.lock(batching))
					synctest.Wait()
				} else {
					w.add(name)
				}
			}
			before := a.tap.Count()
			release()
			time.Sleep(time.Second)
			served.were(e, numbered(20)...)
			atMost(e.T, "requests", a.tap.Count()-before, 3)
		})
	}
}

func TestBatchesKeepExclusion(t *testing.T) {
	conformance(t, func(e *env) {
		peers := []*peer{e.peer("a"), e.peer("b")}
		var inside atomic.Int32
		together(6, func(i int) {
			for range 10 {
				if err := leaselock.Do(e.Context(), peers[i%2].lock(batching), func(context.Context) error {
					defer inside.Add(-1)
					if inside.Add(1) != 1 {
						return errors.New("two holders at once")
					}
					return lasting(time.Millisecond)(e.Context())
				}); err != nil {
					e.Error(err)
				}
			}
		})
		must(e.T, errors.Join(peers[0].Flush(e.Context()), peers[1].Flush(e.Context())))
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestABatchEndsWhenItIsIdleOrOver(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		l := e.peer("a").lock(batching)
		wait := func() time.Duration {
			start := time.Now()
			must(e.T, leaselock.Do(e.Context(), e.peer("b").lock(), nothing))
			return time.Since(start)
		}
		must(e.T, leaselock.Do(e.Context(), l, nothing))
		equal(e.T, "the wait behind an idle batch", wait(), batchTime/10)

		defer e.keepBusy(l, 40*time.Millisecond)()
		defer e.keepBusy(l, 40*time.Millisecond)()
		synctest.Wait()
		equal(e.T, "the wait behind a busy batch", wait(), 280*time.Millisecond)
	})
}

func TestATurnThatIsNotPickedUpEndsItsBatch(t *testing.T) {
	inMemory(t, func(e *env) {
		release := e.blocked()
		var served turns
		try := served.onceEach(always(e.peer("a").lock(batching)))
		e.waitlisted(true, func(ctx context.Context, name string) error {
			err := try(ctx, name)
			if err == nil {
				time.Sleep(time.Second) // The only worker is busy, outside the lock.
			}
			return err
		}).add("r0", "r1")
		next := e.start(e.Context(), e.peer("b").lock(leaselock.WithMaxHold(time.Second)))
		e.queued("a", "b")
		release()
		start := time.Now()
		e.granted(next)
		equal(e.T, "the wait", time.Since(start), batchTime/10)
		time.Sleep(time.Minute)
		served.were(e, "r0", "r1")
	})
}

func TestTokensRiseAcrossABatch(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		l := e.peer("a").lock(batching)
		var s section
		for range 3 {
			unread := e.acquire(e.Context(), l)
			must(e.T, l.Release(unread))
			_, has := l.Token(unread)
			equal(e.T, "a hold that never read its token has one", has, false)
			must(e.T, leaselock.Do(e.Context(), l, s.run))
			equal(e.T, "the holder after a token was read", e.holder(), "")
		}
	})
}

func TestEachHoldOfABatchIsAHoldOfItsOwn(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		l := a.lock(leaselock.WithBatching(5*time.Second), leaselock.WithMaxHold(3*time.Second))
		first := e.acquire(e.Context(), l)
		time.Sleep(2 * time.Second)
		must(e.T, l.Release(first))
		second := e.acquire(e.Context(), l)
		wantErr(e.T, first.Err(), context.Canceled)
		wantErr(e.T, l.Renew(first), leaselock.ErrNotHeld)
		wantErr(e.T, l.Release(first), leaselock.ErrNotHeld)
		must(e.T, leaselock.Do(second, l, nothing))
		equal(e.T, "writes: the grant, and the re-entry", a.tap.Writes(), 2)

		start := time.Now()
		e.lost(second)
		equal(e.T, "the second hold's time", time.Since(start), 3*time.Second)
		wantErr(e.T, l.Release(second), leaselock.ErrOverdue)
		wantErr(e.T, context.Cause(first), context.Canceled)
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestAnIdleBatchKeepsNoneOfItsClientsCallsOut(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		a := e.peer("a")
		for _, other := range []func() error{
			func() error { return leaselock.TryDo(e.Context(), a.lock(), nothing) },
			func() error { return leaselock.TryDo(e.Context(), a.reader(), nothing) },
			func() error { return leaselock.Do(e.Context(), a.lock(anHour), nothing) },
			func() error { return errors.Join(a.tryClaim("m", anHour), a.unclaim("m")) },
		} {
			must(e.T, leaselock.Do(e.Context(), a.lock(batching), nothing))
			start := time.Now()
			must(e.T, other())
			equal(e.T, "the wait", time.Since(start), 0)
		}
	})
}

func TestBadBatchesAreRefusedWithTheFix(t *testing.T) {
	c := offline(t)
	for fix, opts := range map[string][]leaselock.Option{
		"give a positive duration": {leaselock.WithBatching(0)},
		"raise WithTTL":            {leaselock.WithBatching(5*time.Second + 1)},
		"WithoutKeepAlive":         {batching, leaselock.WithoutKeepAlive()},
	} {
		_, err := c.NewLock(fakeKey, opts...)
		wantAPI(t, err, isInvalid, fix)
	}
	_, err := c.NewReadLock(fakeKey, batching)
	wantAPI(t, err, isInvalid, "give it to NewLock")
}

func TestFlushFreesWhatNobodyIsInside(t *testing.T) {
	inMemory(t, func(e *env) {
		a, long := e.peer("a"), leaselock.WithBatching(5*time.Second)
		must(e.T, leaselock.Do(e.Context(), a.lockOn("idle", long), nothing))
		inUse := e.acquire(e.Context(), a.lock(long))
		a.tap.Set(away(10 * time.Millisecond))
		must(e.T, a.Flush(e.Context()))
		equal(e.T, "the idle batch's holder", e.at("idle").holder(), "")
		must(e.T, inUse.Err())
		must(e.T, a.lock().Release(inUse))
		equal(e.T, "the holder after the hold that was in use", e.holder(), "")

		must(e.T, leaselock.Do(e.Context(), a.lock(long), nothing))
		a.tap.Set(unreachable)
		wantErr(e.T, a.Flush(e.within(time.Second)), context.DeadlineExceeded)
		wantErr(e.T, a.Flush(e.Context()), syscall.ECONNREFUSED)
	})
}

const replicaEnv = "LEASELOCK_TEST_REPLICA"

// runAsReplicaIfAsked runs a manager until SIGTERM, and exits. Each ConfigMap names a lock to take.
func runAsReplicaIfAsked() {
	namespace, kubeconfig, asked := strings.Cut(os.Getenv(replicaEnv), " ")
	if !asked {
		return
	}
	if err := runReplica(namespace, kubeconfig); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runReplica(namespace, kubeconfig string) error {
	cfg, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	mgr, mgrErr := manager.New(cfg, managerOptions(namespace, manager.Options{}))
	locks, err := leaselock.NewForConfig(cfg, leaselock.WithIdentity("replica"), leaselock.WithTTL(time.Hour))
	if err := errors.Join(mgrErr, err); err != nil {
		return err
	}
	waits := leaselock.NewWaitlist()
	err = builder.ControllerManagedBy(mgr).For(&corev1.ConfigMap{}).WatchesRawSource(waits).
		Complete(waits.Wrap(reconcile.Func(func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
			l, err := locks.NewLock(req.NamespacedName, leaselock.WithBatching(20*time.Minute))
			if err != nil {
				return reconcile.Result{}, err
			}
			if req.Name == "all" { // It keeps a turn for one key while it waits for the other.
				other, _ := locks.NewLock(types.NamespacedName{Namespace: namespace, Name: "busy"})
				return reconcile.Result{}, leaselock.TryDo(ctx, leaselock.All(l, other), nothing)
			}
			return reconcile.Result{}, leaselock.TryDo(ctx, l, nothing)
		})))
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return errors.Join(mgr.Start(ctx), locks.Flush(context.Background()))
}

func TestSIGTERMLeavesNoBatchTurnOrQueueEntry(t *testing.T) {
	e := onServer(t)
	e.at("busy").blocked()
	kubeconfig, err := e.plane.Kubeconfig()
	must(t, err)
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), replicaEnv+"="+e.key.Namespace+" "+kubeconfig), os.Stderr
	must(t, cmd.Start())
	for _, name := range []string{"batch", "all"} {
		must(t, e.ctrl.Create(t.Context(), configMap(e.key.Namespace, name)))
	}
	e.at("busy").queued("replica")
	testenv.Eventually(t, "a batch and a turn", func() bool {
		return e.at("batch").holder() != "" && e.at("all").holder() != ""
	})

	must(t, cmd.Process.Signal(syscall.SIGTERM))
	must(t, cmd.Wait())
	equal(t, "holders", e.at("batch").holder()+e.at("all").holder(), "")
	equal(t, "waiters", len(e.at("busy").peer("b").inspect().Waiters), 0)
}
