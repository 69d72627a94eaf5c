package leaselock_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// section is a critical section that notices company, and tokens that do not rise.
type section struct {
	inside, entries atomic.Int32
	lastToken       atomic.Int64
	anyToken        bool // on a fake, tokens restart after a delete
}

func (s *section) run(ctx context.Context) error {
	defer s.inside.Add(-1)
	if s.inside.Add(1) != 1 {
		return errors.New("two holders at once")
	}
	if s.lastToken.Swap(token(ctx)) >= token(ctx) && !s.anyToken {
		return errors.New("the token did not rise")
	}
	s.entries.Add(1)
	time.Sleep(2 * time.Millisecond)
	return nil
}

// contend has each of locks enter one section, rounds times, all at once.
func (e *env) contend(s *section, rounds int, locks ...*leaselock.Lock) {
	e.Helper()
	ctx := e.within(3 * time.Minute)
	together(len(locks), func(i int) {
		for range rounds {
			if err := leaselock.Do(ctx, locks[i], s.run); err != nil {
				e.Error(err)
				return
			}
		}
	})
	equal(e.T, "entries", int(s.entries.Load()), rounds*len(locks))
}

func TestOneHoldAtATime(t *testing.T) {
	conformance(t, func(e *env) {
		// Two replicas with one host name; workers that share a Lock; workers with a Lock each.
		a, b := e.peer("node"), e.peer("node")
		shared := a.lock()
		e.contend(&section{}, 5, shared, shared, a.lock(), b.lock(), b.lock(), e.peer("c").lock())
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestTryAcquireNamesTheHolder(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("node_a")
		l := a.lock()
		held := e.acquire(e.Context(), l)
		e.busy(l, "node_a")
		e.busy(e.peer("node_a").lock(), "node_a")
		must(e.T, l.Release(held))
		held, err := l.TryAcquire(e.Context())
		must(e.T, err)
		must(e.T, l.Release(held))
	})
}

func TestTheRecordIsAnOrdinaryLease(t *testing.T) {
	conformance(t, func(e *env) {
		l := e.peer("a").lock()
		var holders []string
		for i := range int32(2) {
			held := e.acquire(e.Context(), l)
			spec := e.lease().Spec
			holders = append(holders, *spec.HolderIdentity)
			matches(e.T, "holder", holders[i], `^a_[0-9a-f]{16}$`)
			equal(e.T, "duration", *spec.LeaseDurationSeconds, 15)
			equal(e.T, "transitions", *spec.LeaseTransitions, i)
			sameTime(e.T, "acquireTime", spec.AcquireTime.Time, spec.RenewTime.Time)
			must(e.T, l.Release(held))
			spec = e.lease().Spec
			if spec.HolderIdentity != nil || spec.AcquireTime != nil || spec.RenewTime != nil {
				e.Fatalf("a free Lease has the spec %v", &spec)
			}
		}
		equal(e.T, "the id is reused", holders[0] == holders[1], false)
	})
}

func TestCancellingIsNotReleasing(t *testing.T) {
	everywhere(t, func(e *env) {
		l := e.peer("a").lock(leaselock.WithTTL(3 * time.Second))
		ctx, cancel := context.WithCancel(e.Context())
		held := e.acquire(ctx, l)
		cancel()
		wantErr(e.T, held.Err(), context.Canceled)

		_, err := e.peer("b").lock().Acquire(e.within(4 * time.Second)) // The work winds down slowly.
		wantHeld(e.T, err, "a")
		must(e.T, l.Release(held))
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestDoReturnsTheErrorAndReleasesOnPanic(t *testing.T) {
	everywhere(t, func(e *env) {
		l, boom := e.peer("a").lock(), errors.New("boom")
		equal(e.T, "error", leaselock.Do(e.Context(), l, func(context.Context) error { return boom }), boom)
		defer func() {
			equal[any](e.T, "the panic", recover(), "boom")
			equal(e.T, "holder", e.holder(), "")
		}()
		_ = leaselock.Do(e.Context(), l, func(context.Context) error { panic("boom") })
	})
}

func TestReleaseWithoutAHoldWritesNothingAndLogs(t *testing.T) {
	everywhere(t, func(e *env) {
		var own, fromContext logBook
		a, b := e.peer("a", leaselock.WithLogger(own.logger())), e.peer("b")
		l := a.lock()
		spent := e.acquire(e.Context(), l)
		must(e.T, l.Release(spent))
		equal(e.T, "log of normal running", own.String(), "")

		others := e.acquire(e.Context(), b.lock(leaselock.WithTTL(time.Hour)))
		failed, err := l.TryAcquire(e.Context())
		wantErr(e.T, err, leaselock.ErrHeld)
		e.untouched(func() {
			for _, ctx := range []context.Context{spent, failed, others} {
				wantErr(e.T, l.Release(ctx), leaselock.ErrNotHeld)
				wantErr(e.T, l.Renew(ctx), leaselock.ErrNotHeld)
			}
			wantErr(e.T, l.Release(withLogger(e.Context(), &fromContext)), leaselock.ErrNotHeld)
		})
		equal(e.T, "errors in the Client's log", strings.Count(own.String(), `"error"=`), 3)
		equal(e.T, "errors in the context's log", strings.Count(fromContext.String(), `"error"=`), 1)
	})
}

func TestReleaseWhoseReplyIsLostSucceeds(t *testing.T) {
	onServers(t, func(e *env) {
		a := e.peer("a")
		l := a.lock()
		held := e.acquire(e.Context(), l)
		a.tap.Once("patch", loseReply)
		must(e.T, l.Release(held))
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestTokensRise(t *testing.T) {
	conformance(t, func(e *env) {
		_, ok := leaselock.Token(e.Context())
		equal(e.T, "a plain context has a token", ok, false)
		var s section
		e.contend(&s, 3, e.peer("a").lock(), e.peer("b").lock())
		if e.plane != nil {
			e.remove()
			must(e.T, leaselock.Do(e.Context(), e.peer("c").lock(), s.run))
		}
	})
}

func TestAWaitThatEndsSaysWhy(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		limited := a.lock(leaselock.WithAcquireTimeout(time.Second))
		held := e.acquire(e.Context(), limited)
		for _, l := range []*leaselock.Lock{limited, e.peer("b").lock(leaselock.WithAcquireTimeout(time.Second))} {
			ctx, err := l.Acquire(e.Context())
			wantErr(e.T, err, context.DeadlineExceeded)
			wantHeld(e.T, err, "a")
			equal(e.T, "the returned context", ctx, e.Context())
		}
		must(e.T, held.Err()) // The time-out limits the wait, and not the hold.
	})
}

func TestAnEndedContextAcquiresNothing(t *testing.T) {
	everywhere(t, func(e *env) {
		ctx, cancel := context.WithCancel(e.Context())
		cancel()
		l := e.peer("a").lock()
		_, err := l.Acquire(ctx)
		wantErr(e.T, err, context.Canceled)
		_, err = l.TryAcquire(ctx)
		wantErr(e.T, err, context.Canceled)
		equal(e.T, "Lease", e.lease(), nil)
	})
}

func TestGivingUpWithAWriteInFlightLeavesNothing(t *testing.T) {
	for _, reply := range []string{"arrives", "hangs"} {
		t.Run("reply "+reply, func(t *testing.T) {
			e := onServer(t)
			a := e.peer("a")
			ctx, cancel := context.WithCancel(e.Context())
			a.tap.Once("create", func(c testenv.Call) (*http.Response, error) {
				resp, err := c.Send()
				cancel()
				if reply == "hangs" {
					<-e.Context().Done()
				}
				return resp, err
			})
			_, err := a.lock(leaselock.WithTTL(3 * time.Second)).Acquire(ctx)
			wantErr(t, err, context.Canceled)
			equal(t, "holder", e.holder(), "")
			requests := a.tap.Count()
			time.Sleep(2 * time.Second)
			equal(t, "requests", a.tap.Count(), requests)
		})
	}
}

func TestAnUncontendedCycleIsTwoRequests(t *testing.T) {
	onServers(t, func(e *env) {
		a := e.peer("a", leaselock.WithTTL(time.Hour))
		var s section
		must(e.T, leaselock.Do(e.Context(), a.lock(), s.run))
		before := a.tap.Count()
		for range 10 {
			must(e.T, leaselock.Do(e.Context(), a.lock(), s.run))
		}
		equal(e.T, "requests", a.tap.Count()-before, 20)
	})
}

func TestMetadataIsAddedAndOthersIsKept(t *testing.T) {
	conformance(t, func(e *env) {
		theirs := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: "theirs", UID: "1"}
		ours := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: "ours", UID: "2"}
		a := e.peer("a", leaselock.WithLabels(map[string]string{"a/default": "1"}))
		opts := []leaselock.Option{
			leaselock.WithLabels(map[string]string{"ours": "2"}),
			leaselock.WithAnnotations(map[string]string{"a/ours": `"~/`}),
			leaselock.WithOwnerReference(ours),
		}
		e.at("bare").plant(coordinationv1.LeaseSpec{})
		e.plant(coordinationv1.LeaseSpec{})
		e.edit(func(l *coordinationv1.Lease) {
			l.Labels, l.Annotations = map[string]string{"theirs": "3"}, map[string]string{"theirs": "4"}
			l.OwnerReferences = []metav1.OwnerReference{theirs}
		})
		for name, owners := range map[string]int{"new": 1, "bare": 1, e.key.Name: 2} {
			e.contend(&section{}, 2, a.lockOn(name, opts...))
			lease := e.at(name).lease()
			equal(e.T, "our metadata",
				lease.Labels["a/default"]+lease.Labels["ours"]+lease.Annotations["a/ours"], `12"~/`)
			equal(e.T, "owners", len(lease.OwnerReferences), owners)
			equal(e.T, "our owner", lease.OwnerReferences[owners-1], ours)
		}
		lease := e.lease()
		equal(e.T, "their metadata", lease.Labels["theirs"]+lease.Annotations["theirs"], "34")
		equal(e.T, "their owner", lease.OwnerReferences[0], theirs)
	})
}

func TestAHoldSurvivesLosingItsAnnotations(t *testing.T) {
	everywhere(t, func(e *env) {
		l := e.peer("a").lock()
		held := e.acquire(e.Context(), l)
		e.edit(func(l *coordinationv1.Lease) { l.Annotations = nil })
		must(e.T, l.Release(held))
		equal(e.T, "holder", e.holder(), "")
	})
}

func TestDeleteOnRelease(t *testing.T) {
	conformance(t, func(e *env) {
		var locks []*leaselock.Lock
		for range 4 {
			locks = append(locks, e.peer("a").lock(leaselock.WithDeleteOnRelease()))
		}
		e.contend(&section{anyToken: e.plane == nil}, 5, locks...)
		must(e.T, leaselock.Do(e.Context(), locks[0], (&section{}).run))
		equal(e.T, "Lease", e.lease(), nil)
	})
}

func TestDeleteOnReleaseSparesTheNextHold(t *testing.T) {
	e := onServer(t)
	a, next := e.peer("a"), e.peer("b").lock()
	l := a.lock(leaselock.WithDeleteOnRelease())
	held := e.acquire(e.Context(), l)
	slipsIn := make(chan *attempt, 1)
	a.tap.Once("delete", func(c testenv.Call) (*http.Response, error) {
		b := e.start(e.Context(), next)
		<-b.done
		slipsIn <- b
		return c.Send()
	})
	must(t, l.Release(held))
	must(t, next.Renew(e.granted(<-slipsIn)))
}
