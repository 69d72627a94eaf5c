package leaselock_test

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apiruntime "k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/flowcontrol"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func TestNewForConfigSpeaksProtobufAndLeavesTheConfigAlone(t *testing.T) {
	e := onServer(t)
	var tap testenv.Tap
	tap.Set(func(c testenv.Call) (*http.Response, error) {
		resp, err := c.Send()
		if err == nil && resp.Header.Get("Content-Type") != apiruntime.ContentTypeProtobuf {
			t.Errorf("the reply to %s is in %s", c.Verb, resp.Header.Get("Content-Type"))
		}
		return resp, err
	})
	cfg := tap.Wrap(e.plane.Config())
	cfg.Timeout = time.Minute
	before := fmt.Sprintf("%#v", *cfg)
	c, err := leaselock.NewForConfig(cfg)
	must(t, err)
	l, err := c.NewLock(e.key)
	must(t, err)
	e.contend(&section{}, 1, l)
	equal(t, "config", fmt.Sprintf("%#v", *cfg), before)
}

func TestABusyRateLimiter(t *testing.T) {
	onServers(t, func(e *env) {
		cfg := e.plane.Config()
		cfg.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(5, 10)
		l := e.peerAs(cfg, "a").lock(leaselock.WithTTL(3 * time.Second))
		held := e.acquire(e.Context(), l)
		for range 500 {
			go func() { _ = cfg.RateLimiter.Wait(e.Context()) }()
		}
		_, err := e.peer("b").lock(leaselock.WithMaxHold(time.Second)).TryAcquire(e.Context())
		wantHeld(e.T, err, "a")
		if strings.HasSuffix(e.Name(), "NewForConfig") {
			time.Sleep(4 * time.Second)
			must(e.T, l.Release(held))
			return
		}
		e.acquire(e.Context(), e.peer("b").lock())
		wantErr(e.T, context.Cause(held), leaselock.ErrLost)
	})
}

func TestAManagersClientStartsNoInformer(t *testing.T) {
	for _, cacheUnstructured := range []bool{false, true} {
		t.Run(fmt.Sprint("Cache.Unstructured=", cacheUnstructured), func(t *testing.T) {
			e := onServer(t)
			var tap testenv.Tap
			cfg := tap.Wrap(e.plane.User(t, e.key.Namespace, testenv.LeaseRule("get", "create", "patch")))
			mgr, err := manager.New(cfg, manager.Options{
				Scheme:  apiruntime.NewScheme(), // It need not know Leases.
				Metrics: metricsserver.Options{BindAddress: "0"},
				Client:  client.Options{Cache: &client.CacheOptions{Unstructured: cacheUnstructured}},
			})
			must(t, err)
			go func() { _ = mgr.Start(e.Context()) }()
			<-mgr.Elected()

			var locks []*leaselock.Lock
			for range 3 {
				c, err := leaselock.New(mgr.GetClient())
				must(t, err)
				l, err := c.NewLock(e.key)
				must(t, err)
				locks = append(locks, l)
			}
			e.contend(&section{}, 3, locks...)
			equal(t, "lists and watches", tap.Count("list", "watch"), 0)
		})
	}
}

var libraryFrame = regexp.MustCompile(`/leaselock\.|/leaselock/internal/\w+\.|StreamWatcher`)

// Not parallel, so that no other test's goroutines are about.
func TestNoGoroutineOutlivesTheLastRelease(t *testing.T) {
	e := serverEnv(t)
	a, b := e.peer("a"), e.peer("b")
	e.contend(&section{}, 5, a.lock(), a.lock(), b.lock())
	testenv.Eventually(t, "the library's goroutines to end", func() bool {
		stacks := make([]byte, 1<<20)
		all := string(stacks[:runtime.Stack(stacks, true)])
		return !libraryFrame.MatchString(strings.ReplaceAll(all, "/internal/testing/", "/tools/"))
	})
}

// These run in real time, so that the goroutines truly race.
func TestFiftyContendersOnAFakeHaveOneWinner(t *testing.T) {
	for name, newEnv := range fakes {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t)
			e.at("free").plant(coordinationv1.LeaseSpec{})
			for _, name := range []string{"absent", "free"} {
				var winners atomic.Int32
				together(50, func(int) {
					l := e.peer("same").lockOn(name, leaselock.WithTTL(time.Hour))
					if held, err := l.TryAcquire(e.Context()); err == nil {
						winners.Add(1)
						t.Cleanup(func() { _ = l.Release(held) })
					}
				})
				equal(t, "winners on a Lease that is "+name, winners.Load(), 1)
			}
		})
	}
}

func TestDeletingOnAFakeKeepsExclusion(t *testing.T) {
	for name, newEnv := range fakes {
		t.Run(name, func(t *testing.T) {
			e, s := newEnv(t), &section{anyToken: true}
			together(8, func(int) {
				l := e.peer("a").lock(leaselock.WithDeleteOnRelease())
				for range 40 {
					held, err := l.TryAcquire(e.Context())
					if err != nil {
						continue
					}
					if runErr, err := s.run(held), l.Release(held); runErr != nil || err != nil {
						t.Error(runErr, err)
					}
				}
			})
			above(t, "entries", s.entries.Load(), 0)
		})
	}
}

func TestAWaiterOnAFakeKeepsUpWithOtherLeases(t *testing.T) {
	onFakes(t, func(e *env) {
		a := e.peer("a")
		l := a.lock()
		held := e.acquire(e.Context(), l)
		b := e.start(e.Context(), e.peer("b").lock())
		e.waiting(b)
		for i := range 100 { // 200 events that the fake's watcher does not filter, and panics on if unread
			must(e.T, leaselock.Do(e.Context(), a.lockOn("other-"+strconv.Itoa(i)), func(context.Context) error {
				return nil
			}))
		}
		e.waiting(b)
		must(e.T, l.Release(held))
		e.granted(b)
	})
}
