package leaselock_test

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testenv"
)

func TestAWaiterWakesByWatch(t *testing.T) {
	t.Parallel()
	for name, connect := range map[string]func(*rest.Config, ...leaselock.Option) (*leaselock.Client, error){
		"NewForConfig":    leaselock.NewForConfig,
		"NewForClientset": constructors["NewForClientset"],
		"New": func(cfg *rest.Config, opts ...leaselock.Option) (*leaselock.Client, error) {
			c, err := client.NewWithWatch(cfg, client.Options{})
			if err != nil {
				return nil, err
			}
			return leaselock.New(c, opts...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			e.connect = connect
			b := e.peer("b")
			e.handOver(b, func() { time.Sleep(time.Second) })
			equal(t, "watches", b.tap.Count("watch"), 1)
			equal(t, "reads", b.tap.Count("get"), 1)
		})
	}
}

// handOver has next wait for the lock, runs meanwhile, releases, and checks that next gets it.
func (e *env) handOver(next *peer, meanwhile func()) {
	e.Helper()
	l := e.peer("a").lock(leaselock.WithTTL(time.Hour))
	held := e.acquire(e.Context(), l)
	b := e.start(e.Context(), next.lock())
	e.waiting(b)
	meanwhile()
	must(e.T, l.Release(held))
	e.granted(b)
}

func TestAWaiterOnAFakeWakesAtOnce(t *testing.T) {
	onFakes(t, func(e *env) {
		var released time.Time
		e.handOver(e.peer("b"), func() { released = time.Now() })
		equal(e.T, "delay", time.Since(released), 0)
	})
}

func TestAWaiterThatMayNotWatchPolls(t *testing.T) {
	e := onServer(t)
	b := e.peerAs(e.plane.User(t, e.key.Namespace, testenv.LeaseRule("get", "create", "patch")), "b")
	e.handOver(b, func() {
		testenv.Eventually(t, "polls", func() bool { return b.tap.Count("get") > 3 })
	})
	equal(t, "watches", b.tap.Count("watch"), 1)
}

func stream(c testenv.Call, body io.Reader) *http.Response {
	return &http.Response{
		StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}},
		Body: io.NopCloser(body), Request: c.Req,
	}
}

func TestAWaiterOutlivesABrokenWatch(t *testing.T) {
	gone := apierrors.NewResourceExpired("too old resource version")
	for name, broken := range map[string]testenv.Hook{
		"closes":      func(c testenv.Call) (*http.Response, error) { return stream(c, http.NoBody), nil },
		"answers 410": failWith(gone),
		"sends 410": func(c testenv.Call) (*http.Response, error) {
			status := gone.Status()
			status.Kind, status.APIVersion = "Status", "v1"
			event, err := json.Marshal(metav1.WatchEvent{Type: "ERROR", Object: runtime.RawExtension{Object: &status}})
			return stream(c, bytes.NewReader(event)), err
		},
		"hangs": func(c testenv.Call) (*http.Response, error) {
			<-c.Req.Context().Done()
			return nil, c.Req.Context().Err()
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			b := e.peer("b", leaselock.WithTTL(3*time.Second))
			b.tap.Set(func(c testenv.Call) (*http.Response, error) {
				if c.Verb == "watch" {
					return broken(c)
				}
				return c.Send()
			})
			e.handOver(b, func() {})
			equal(t, "it read again", b.tap.Count("get") > 1, true)
		})
	}
}

func TestAWaiterSeesTheLeaseDeleted(t *testing.T) {
	everywhere(t, func(e *env) {
		e.plant(heldSpec("other", time.Hour, 0))
		b := e.start(e.Context(), e.peer("b").lock())
		e.waiting(b)
		e.remove()
		e.granted(b)
	})
}
