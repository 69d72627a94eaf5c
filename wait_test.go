package leaselock_test

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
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
			// Once it watches, no read is answered, so only the watch can let it in.
			e.handOver(b, func() {
				testenv.Eventually(t, "a watch", func() bool { return b.tap.Count("watch") > 0 })
				b.tap.Set(forVerb("get", testenv.Call.Swallow))
			})
		})
	}
	inMemory(t, func(e *env) {
		b := e.peer("b")
		e.handOver(b, func() { time.Sleep(time.Second) })
		equal(e.T, "watches", b.tap.Count("watch"), 1)
		equal(e.T, "reads", b.tap.Count("get"), 1)
	})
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
	onEachFake(t, func(e *env) {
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
		"hangs": testenv.Call.Swallow,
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
			above(t, "reads", b.tap.Count("get"), 1)
		})
	}
}

// lateBody holds a watch's events back, so that each arrives a second or more after it was sent.
type lateBody struct{ io.ReadCloser }

func (b lateBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	time.Sleep(time.Second)
	return n, err
}

// Such a watch gives no sign that it has failed, and the others pass a waiter that does not hear of its turn.
func TestAWaiterWithAUselessWatchIsNotStarved(t *testing.T) {
	t.Parallel()
	for name, useless := range map[string]testenv.Hook{
		"silent": testenv.Call.Swallow,
		"late": func(c testenv.Call) (*http.Response, error) {
			resp, err := c.Send()
			if err == nil {
				resp.Body = lateBody{resp.Body}
			}
			return resp, err
		},
	} {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			release := e.blocked()
			ctx, stop := context.WithCancel(e.Context())
			var busy sync.WaitGroup
			defer busy.Wait()
			defer stop()
			for _, name := range []string{"x", "y"} {
				l := e.peer(name).lock()
				busy.Go(func() {
					for ctx.Err() == nil {
						_ = leaselock.Do(ctx, l, func(context.Context) error {
							time.Sleep(100 * time.Millisecond)
							return nil
						})
					}
				})
			}
			b := e.peer("b")
			b.tap.Set(func(c testenv.Call) (*http.Response, error) {
				if c.Verb == "watch" {
					return useless(c)
				}
				time.Sleep(50 * time.Millisecond) // It loses any race, so only the queue can let it in.
				return c.Send()
			})
			waiting := e.start(e.Context(), b.lock())
			testenv.Eventually(t, "b to watch", func() bool { return b.tap.Count("watch") > 0 })
			release()
			e.granted(waiting)
		})
	}
}

func TestAWaiterSeesTheLeaseDeleted(t *testing.T) {
	conformance(t, func(e *env) {
		e.plant(heldSpec("other", time.Hour, 0))
		b := e.start(e.Context(), e.peer("b").lock())
		e.waiting(b)
		e.remove()
		e.granted(b)
	})
}
