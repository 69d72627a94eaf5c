package leaselock_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

const slots = 32

func slotKey(i int) string { return fmt.Sprintf("leaselock/queue-%02d", i) }

func (e *env) queued(names ...string) {
	e.Helper()
	observer := e.peer("observer")
	testenv.Eventually(e.T, fmt.Sprint("the queue to be ", names), func() bool {
		return slices.Equal(observer.inspect().Waiters, names)
	})
}

// plantWaiters writes entries of waiters that will never come.
func (e *env) plantWaiters(n int) {
	e.Helper()
	e.edit(func(l *coordinationv1.Lease) {
		for i := range n {
			l.Annotations[slotKey(i)] = fmt.Sprintf("%d dead_%d", i+1, i)
		}
	})
}

// turns records who entered the lock, in order.
type turns struct {
	wg    sync.WaitGroup
	mu    sync.Mutex
	order []string
}

func (t *turns) note(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.order = append(t.order, name)
}

func (t *turns) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.Join(t.order, " ")
}

func (t *turns) take(e *env, name string, l *leaselock.Lock) {
	t.wg.Go(func() {
		if err := leaselock.Do(e.Context(), l, func(context.Context) error {
			t.note(name)
			return nil
		}); err != nil {
			e.Error(err)
		}
	})
}

// were checks the order in virtual time. On a real server a waiter that load has stalled is passed, as it
// should be, so there it checks only that all were served.
func (t *turns) were(e *env, want ...string) {
	e.Helper()
	t.wg.Wait()
	got := strings.Fields(t.String())
	if e.plane != nil {
		got, want = slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))
	}
	equal(e.T, "order", strings.Join(got, " "), strings.Join(want, " "))
}

// blocked holds the lock, and returns the function that releases it.
func (e *env) blocked() (release func()) {
	e.Helper()
	l := e.peer("blocker").lock(anHour)
	held := e.acquire(e.Context(), l)
	return func() { must(e.T, l.Release(held)) }
}

func TestProcessesAreServedInArrivalOrderUpToTheCap(t *testing.T) {
	everywhere(t, func(e *env) {
		release := e.blocked()
		var served turns
		var names []string
		for i := range slots {
			names = append(names, strconv.Itoa(100-i))
			served.take(e, names[i], e.peer(names[i]).lock())
			e.queued(names...)
		}
		release()
		served.were(e, names...)
		e.queued()
	})
}

func TestGoroutinesAreServedInArrivalOrderAndABusyClientTakesTurns(t *testing.T) {
	everywhere(t, func(e *env) {
		release, busy := e.blocked(), e.peer("busy")
		var served turns
		for i := range 4 {
			served.take(e, strconv.Itoa(i), busy.lock())
			e.queued("busy")
			time.Sleep(100 * time.Millisecond)
		}
		served.take(e, "other", e.peer("other").lock())
		e.queued("busy", "other")
		release()
		served.were(e, "0", "other", "1", "2", "3")
	})
}

func TestAWaiterGetsTheNextTurnFromALoopingHolder(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		a, observer := e.peer("a").lock(), e.peer("observer")
		held := e.acquire(e.Context(), a)
		b := e.peer("b").lock()
		var served atomic.Bool
		var wg sync.WaitGroup
		wg.Go(func() {
			_ = leaselock.Do(e.Context(), b, func(context.Context) error {
				served.Store(true)
				return nil
			})
		})
		for start := time.Now(); !served.Load(); {
			equal(e.T, "B is starved", time.Since(start) > time.Minute, false)
			time.Sleep(time.Millisecond)
			queued := len(observer.inspect().Waiters) > 0
			must(e.T, a.Release(held))
			held = e.acquire(e.Context(), a)
			equal(e.T, "A went ahead of B", queued && !served.Load(), false)
		}
		wg.Wait()
	})
}

func TestOneClientsGoroutinesNeedNoQueueAndNoWatch(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a", anHour)
		e.contend(&section{}, 1, slices.Repeat([]*leaselock.Lock{a.lock()}, 100)...)
		equal(e.T, "writes", a.tap.Writes(), 101) // Each release is the next one's grant.
		equal(e.T, "reads and watches", a.tap.Count("get", "watch"), 1)
	})
}

func TestACancelledWaiterLeaves(t *testing.T) {
	conformance(t, func(e *env) {
		e.blocked()
		before := len(e.lease().Annotations)
		ctx, cancel := context.WithCancel(e.Context())
		b := e.start(ctx, e.peer("b").lock())
		e.queued("b")
		cancel()
		e.await(b.done, "Acquire")
		wantErr(e.T, b.err, context.Canceled)
		wantHeld(e.T, b.err, "blocker")
		equal(e.T, "annotations", len(e.lease().Annotations), before)
	})
}

func TestDeadWaitersDelayTheNextByABoundedTime(t *testing.T) {
	onFakes(t, func(e *env) {
		for _, ttl := range []time.Duration{time.Second, 15 * time.Second, time.Hour} {
			for dead, limit := range map[int]time.Duration{1: time.Second, slots - 1: ttl, slots: ttl} {
				e := e.at(fmt.Sprintf("ttl-%d-dead-%d", ttl, dead))
				release := e.blocked()
				e.plantWaiters(dead)
				l := e.peer("b").lock(leaselock.WithTTL(ttl))
				b := e.start(e.Context(), l)
				time.Sleep(6 * time.Second) // One that is outside the queue backs off as far as it will.
				release()
				start := time.Now()
				held := e.granted(b)
				between(e.T, e.key.Name, time.Since(start), 100*time.Millisecond, limit)
				e.queued()
				must(e.T, l.Release(held))
			}
		}
	})
}

func TestDeadWaitersArePassedAndCleared(t *testing.T) {
	everywhere(t, func(e *env) {
		e.blocked()()
		e.plantWaiters(slots)
		l := e.peer("b").lock()
		held, err := l.TryAcquire(e.Context()) // It ignores the queue, and leaves it be.
		must(e.T, err)
		must(e.T, l.Release(held))
		equal(e.T, "waiters", len(e.peer("b").inspect().Waiters), slots)

		// The grace of a full queue is longer than this caller can wait.
		e.acquire(e.within(4*time.Second), e.peer("impatient").lock())
		e.queued()
	})
}

func TestADroppedWaiterKeepsItsPlace(t *testing.T) {
	everywhere(t, func(e *env) {
		e.blocked()
		e.start(e.Context(), e.peer("first").lock())
		e.queued("first")
		e.start(e.Context(), e.peer("second").lock())
		e.queued("first", "second")
		e.edit(func(l *coordinationv1.Lease) {
			for key, value := range l.Annotations {
				if strings.Contains(value, " first_") {
					delete(l.Annotations, key)
				}
			}
		})
		e.queued("first", "second")
	})
}

func TestPollersAreServedInTurnBesideWatchers(t *testing.T) {
	test := func(e *env, poller func(name string) *peer) {
		release := e.blocked()
		var served turns
		names := []string{"poller-1", "watcher-1", "poller-2", "watcher-2"}
		for i, name := range names {
			p := e.peer(name)
			if i%2 == 0 {
				p = poller(name)
			}
			served.take(e, name, p.lock())
			e.queued(names[:i+1]...)
		}
		time.Sleep(2 * time.Second) // The pollers slow down as far as they will.
		release()
		served.were(e, names...)
	}
	inMemory(t, func(e *env) {
		test(e, func(name string) *peer {
			p := e.peer(name)
			p.tap.Set(forVerb("watch", forbid))
			return p
		})
	})
	e := onServer(t)
	noWatch := e.plane.User(t, e.key.Namespace, testenv.LeaseRule("get", "create", "patch"))
	test(e, func(name string) *peer { return e.peerAs(noWatch, name) })
}

func TestMalformedEntriesAreIgnoredAndCleared(t *testing.T) {
	everywhere(t, func(e *env) {
		release := e.blocked()
		before := len(e.lease().Annotations)
		junk := []string{
			"", "x", "1", "1 ", "0 a", "-1 a", "1.5 a", "9223372036854775807 a", "99999999999999999999 a",
			`{"ticket":1}`,
		}
		e.edit(func(l *coordinationv1.Lease) {
			for i := range slots {
				l.Annotations[slotKey(i)] = junk[i%len(junk)]
			}
			l.Annotations[slotKey(slots)], l.Annotations["leaselock/queue-x"] = "1 a", "1 a"
		})
		e.queued()
		b := e.start(e.Context(), e.peer("b").lock())
		e.queued("b")
		release()
		e.granted(b)
		equal(e.T, "annotations", len(e.lease().Annotations), before)
	})
}

func TestACrowdFitsTheCapAndAllFinish(t *testing.T) {
	inMemory(t, func(e *env) {
		release := e.blocked()
		peers, observer := make([]*peer, 50), e.peer("observer")
		var served turns
		for i := range peers {
			peers[i] = e.peer("p")
			served.take(e, "p", peers[i].lock())
		}
		sum := func(verb string) (n int) {
			for _, p := range peers {
				n += p.tap.Count(verb)
			}
			return n
		}
		testenv.Eventually(e.T, "a full queue", func() bool {
			return len(observer.inspect().Waiters) == slots && sum("watch") >= slots
		})
		time.Sleep(time.Second)
		equal(e.T, "watches", sum("watch"), slots)
		release()
		served.were(e, slices.Repeat([]string{"p"}, len(peers))...)
	})
}

func TestANewcomerWritesNothingToASwampedServerYetIsNotKeptOut(t *testing.T) {
	inMemory(t, func(e *env) {
		release, b := e.blocked(), e.peer("b")
		b.tap.Set(func(c testenv.Call) (*http.Response, error) {
			if c.Verb == "get" {
				time.Sleep(500 * time.Millisecond)
			}
			return c.Send()
		})
		waiter := e.start(e.Context(), b.lock())
		time.Sleep(time.Second)
		equal(e.T, "writes after one slow read", b.tap.Writes(), 0)
		time.Sleep(time.Second)
		equal(e.T, "waiters, though reads are as slow as ever", fmt.Sprint(e.peer("observer").inspect().Waiters), "[b]")
		release()
		e.granted(waiter)
	})
}

func TestAFarWaiterGetsALockThatAlwaysLooksFree(t *testing.T) {
	inMemory(t, func(e *env) {
		e.blocked()()
		far, near := e.peer("far"), e.peer("near").lock()
		far.tap.Set(func(c testenv.Call) (*http.Response, error) {
			resp, err := c.Send()
			if c.Verb == "get" {
				time.Sleep(400 * time.Millisecond)
			}
			return resp, err
		})
		waiter, start := e.start(e.Context(), far.lock()), time.Now()
		for e.holder() == "" && time.Since(start) < time.Minute {
			time.Sleep(100 * time.Millisecond)
			if held, err := near.TryAcquire(e.Context()); err == nil {
				must(e.T, near.Release(held))
			}
		}
		between(e.T, "its wait", time.Since(start), time.Second, 15*time.Second)
		e.granted(waiter)
	})
}

// Each of a crowd would otherwise try to pass the same queue, by a view that is seconds old.
func TestAWaiterOutsideTheQueueReadsBeforeItWrites(t *testing.T) {
	inMemory(t, func(e *env) {
		e.blocked()()
		e.plantWaiters(slots)
		b := e.peer("b")
		e.start(e.Context(), b.lock())
		time.Sleep(8550*time.Millisecond - time.Microsecond) // The grace of a full queue is all but over.
		e.peer("a").claim("a", anHour)
		time.Sleep(5 * time.Second)
		equal(e.T, "writes", b.tap.Writes(), 0)
	})
}

func TestQueueWritesDoNotLookLikeRenewals(t *testing.T) {
	e := onServer(t)
	e.peer("dead").claim("dead", leaselock.WithTTL(4*time.Second))
	time.Sleep(3 * time.Second)
	waiter := e.peer("waiter")
	e.start(e.Context(), waiter.lock())
	e.queued("waiter")
	waiter.tap.Set(e.hang)
	time.Sleep(3100 * time.Millisecond)
	e.peer("newcomer").claim("newcomer", anHour, leaselock.WithMaxClockSkew(0))
}

// The join is held in flight while the Lease changes hands. The server orders managedFields by whole seconds,
// so each step that moves an entry there has a second of its own.
func TestAJoinSurvivesOurHandOversButNotAForeignHold(t *testing.T) {
	for _, history := range []string{"ours alone", "with a queue", "labelled by another", "created by another"} {
		for _, next := range []string{"ours", "foreign"} {
			t.Run(history+"/"+next, func(t *testing.T) {
				e := onServer(t)
				if history == "created by another" {
					e.plant(heldSpec("", time.Minute, 0))
					// So that its creator keeps a field.
					e.edit(func(l *coordinationv1.Lease) { l.Labels = map[string]string{"k": "v"} })
				}
				a := e.peer("a")
				a.claim("a", anHour)
				switch history {
				case "labelled by another":
					e.edit(func(l *coordinationv1.Lease) { l.Labels = map[string]string{"k": "v"} })
				case "with a queue":
					stuck := e.peer("stuck")
					e.start(e.Context(), stuck.lock())
					e.queued("stuck")
					stuck.tap.Set(e.hang)
				}
				time.Sleep(time.Second)
				a.claim("a", anHour)

				b, status := e.peer("b"), make(chan int, 1)
				b.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
					time.Sleep(time.Second)
					must(t, a.unclaim("a"))
					if next == "foreign" {
						e.steal("other")
					} else {
						a.claim("a2", anHour)
					}
					resp, err := c.Send()
					if err == nil {
						status <- resp.StatusCode
					}
					return resp, err
				})
				e.start(e.Context(), b.lock())
				equal(t, "the join landed", <-status == http.StatusOK, next == "ours")
			})
		}
	}
}

// Our first write after another's reorders managedFields, which a join cannot tell from a foreign hold.
func TestAJoinIsSentAgainWhenManagersChangePlaces(t *testing.T) {
	e := onServer(t)
	a, b := e.peer("a"), e.peer("b")
	a.claim("a", anHour)
	time.Sleep(time.Second)
	e.edit(func(l *coordinationv1.Lease) { l.Labels = map[string]string{"k": "v"} })
	b.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
		time.Sleep(time.Second)
		a.claim("a", anHour)
		return c.Send()
	})
	e.start(e.Context(), b.lock())
	e.queued("b")
	equal(t, "joins", b.tap.Count("patch"), 2)
}

func TestAWaiterLeavesItsEntryUnderAForeignHold(t *testing.T) {
	everywhere(t, func(e *env) {
		e.blocked()
		ctx, cancel := context.WithCancel(e.Context())
		b := e.start(ctx, e.peer("b").lock())
		e.queued("b")
		e.steal("other")
		e.untouched(func() {
			cancel()
			e.await(b.done, "Acquire")
		})
	})
}

func TestALeaseWithWaitersIsNotDeletedOnRelease(t *testing.T) {
	everywhere(t, func(e *env) {
		l := e.peer("a").lock(leaselock.WithDeleteOnRelease())
		held := e.acquire(e.Context(), l)
		e.plantWaiters(1)
		must(e.T, l.Release(held))
		e.queued("dead")
	})
}
