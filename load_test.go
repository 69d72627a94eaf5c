//go:build deep

package leaselock_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These take the whole machine, or much real time, so .ci/deep runs them.

func TestHundredsOfPodsAllFinishOnARealServer(t *testing.T) {
	e := serverEnv(t)
	locks := make([]*leaselock.Lock, 200)
	for i := range locks {
		locks[i] = e.peer("pod").lock()
	}
	e.contend(&section{}, 1, locks...)
}

// Each write takes over a third of the time that the hold counts on, which is 18 s.
func TestAHoldSurvivesASlowWebhook(t *testing.T) {
	e := onServer(t)
	e.webhook(func(_, _ *coordinationv1.Lease) { time.Sleep(6200 * time.Millisecond) })
	l := e.peer("a").lock(leaselock.WithTTL(23 * time.Second))
	held := e.acquire(e.Context(), l)
	time.Sleep(19 * time.Second)
	must(t, context.Cause(held))
	must(t, l.Release(held))
}

func TestAWrappedClientThatCachesEverything(t *testing.T) {
	e := serverEnv(t)
	var tap testenv.Tap
	mgr := e.manager(tap.Wrap(e.plane.Config()), manager.Options{
		Client: client.Options{Cache: &client.CacheOptions{Unstructured: true}, FieldOwner: "theirs", FieldValidation: "Strict"},
	})
	e.run(mgr)
	c, err := leaselock.New(mgr.GetClient())
	must(t, err)
	a := &peer{Client: c, e: e}
	e.contend(&section{}, 3, a.lock(), e.peer("b").lock())
	equal(t, "lists and watches", tap.Count("list", "watch"), 0)

	for i := range 500 {
		e.at(strconv.Itoa(i)).peerSharing(a).claim("a", anHour)
	}
	equal(t, "Leases listed", len(strings.Fields(a.list(nil))), 501)
	time.Sleep(time.Second)
	equal(t, "pruned", a.prune(nil, 0), 1)
}

func TestListReadsInPages(t *testing.T) {
	e := serverEnv(t)
	a := e.peer("a")
	for i := range 501 {
		_, err := a.Claim(e.Context(), e.at(strconv.Itoa(i)).key, "a", anHour)
		must(t, err)
	}
	for _, connect := range constructors {
		e.connect = connect
		b := e.peer("b")
		equal(t, "Leases", len(strings.Fields(b.list(nil))), 501)
		equal(t, "pages", b.tap.Count("list"), 2)
		for range b.List(e.Context(), e.key.Namespace, nil) {
			break
		}
		equal(t, "pages after a loop that stops early", b.tap.Count("list"), 3)
	}
}

func TestABurstOnAFakeDoesNotOverrunAWaiter(t *testing.T) {
	for name, newEnv := range fakes {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t) // In real time, so that the goroutines truly race.
			release, b := e.blocked(), e.start(e.Context(), e.peer("b").lock())
			e.queued("b")
			e.waiting(b)
			together(400, func(i int) {
				if err := leaselock.Do(e.Context(), e.peer("a", anHour).lockOn(fmt.Sprint("other-", i)), nothing); err != nil {
					t.Error(err)
				}
			})
			release()
			e.granted(b)
		})
	}
}
