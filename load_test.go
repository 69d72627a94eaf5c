//go:build deep

package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These take the whole machine, much real time or a further server, so .ci/deep runs them.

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
		Client: client.Options{
			Cache: &client.CacheOptions{Unstructured: true}, FieldOwner: "theirs", FieldValidation: "Strict",
		},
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
				if err := leaselock.Do(e.Context(), e.peer("a", anHour).lockOn(fmt.Sprint("other-", i)),
					nothing); err != nil {
					t.Error(err)
				}
			})
			release()
			e.granted(b)
		})
	}
}

func TestTheGarbageCollectorDeletesALeaseOnlyWithItsOwner(t *testing.T) {
	e := serverEnv(t)
	binaries, err := testenv.Binaries(t.Context(), os.Stderr)
	must(t, err)
	kubeconfig, err := e.plane.Kubeconfig()
	must(t, err)
	collector := exec.CommandContext(t.Context(), filepath.Join(binaries, "kube-controller-manager"),
		"--kubeconfig="+kubeconfig, "--controllers=garbagecollector", "--leader-elect=false", "--secure-port=0")
	must(t, collector.Start())
	t.Cleanup(func() { _ = collector.Wait() }) // The test's context has killed it.

	owner, stranger := configMap(e.key.Namespace, "owner"), configMap(e.plane.Namespace(t), "owner")
	must(t, errors.Join(e.ctrl.Create(t.Context(), owner), e.ctrl.Create(t.Context(), stranger)))
	a := e.peer("a")
	a.claim("a", anHour, leaselock.WithOwner(owner, scheme.Scheme))
	unchecked := e.at("unchecked").peerSharing(a)
	wantErr(t, unchecked.tryClaim("a", anHour, leaselock.WithOwner(stranger, scheme.Scheme)), leaselock.ErrInvalid)

	// This is what that check prevents. It also shows that the collector is at work.
	unchecked.claim("a", anHour, leaselock.WithOwnerReference(
		metav1.OwnerReference{APIVersion: "v1", Kind: "ConfigMap", Name: stranger.Name, UID: stranger.UID}))
	testenv.Eventually(t, "the held Lease to be collected", func() bool { return unchecked.e.lease() == nil })
	equal(t, "the holder while the owner exists", e.holder(), "a")
	must(t, e.ctrl.Delete(t.Context(), owner))
	testenv.Eventually(t, "the Lease to go with its owner", func() bool { return e.lease() == nil })
}
