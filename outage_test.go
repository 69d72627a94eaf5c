package leaselock_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test that a bad moment is not taken for a verdict.

var leasesResource = coordinationv1.Resource("leases")

func TestAHoldLeavesASilentConnection(t *testing.T) {
	e := onServer(t)
	cfg := e.plane.Config()
	proxy := testenv.StartProxy(t, e.plane.Env.ControlPlane.APIServer.HostPort())
	cfg.Host = "https://" + proxy.Address
	a := e.peerAs(cfg, "a")
	l := a.lock()
	held := e.acquire(e.Context(), l)
	proxy.Silence()
	acquired := e.lease().Spec.RenewTime
	testenv.Eventually(t, "a background renewal", func() bool { return !e.lease().Spec.RenewTime.Equal(acquired) })
	must(t, held.Err())
	proxy.Silence()
	must(t, l.Release(held))
	proxy.Silence()
	a.claim("a", anHour)
}

func TestAHoldSurvivesWritesThatTakeFourSeconds(t *testing.T) {
	test := func(e *env, a *peer, d time.Duration) {
		l := a.lock()
		held := e.acquire(e.Context(), l)
		time.Sleep(d)
		must(e.T, context.Cause(held))
		must(e.T, l.Release(held))
	}
	for name, slow := range map[string]testenv.Hook{
		"before it is stored": func(c testenv.Call) (*http.Response, error) {
			select {
			case <-time.After(4 * time.Second):
				return c.Send()
			case <-c.Req.Context().Done():
				return c.Swallow()
			}
		},
		"after it is stored": func(c testenv.Call) (*http.Response, error) {
			resp, err := c.Send()
			select {
			case <-time.After(4 * time.Second):
			case <-c.Req.Context().Done():
			}
			return resp, err
		},
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				a := e.peer("a")
				a.tap.Set(forVerb("patch", slow))
				test(e, a, 5*time.Minute)
			})
		})
	}
}

func TestAHoldSurvivesFiveSecondsOfAnyOutage(t *testing.T) {
	for name, outage := range map[string]testenv.Hook{
		"silence": testenv.Call.Swallow,
		"lost replies": func(c testenv.Call) (*http.Response, error) {
			c.Land()
			return c.Swallow()
		},
		"refusals": unreachable,
		"a proxy":  answer(http.StatusNotFound),
		"403":      forbid,
		"401":      failWith(apierrors.NewUnauthorized("expired")),
		"429":      failWith(apierrors.NewTooManyRequests("slow down", 8)),
		"500":      failWith(apierrors.NewServiceUnavailable("starting")),
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				a := e.peer("a")
				holds := []context.Context{e.acquire(e.Context(), e.at("shared").peerSharing(a).reader())}
				for i := range 40 { // Their renewals fall at every moment of the outage.
					holds = append(holds, e.acquire(e.Context(), a.lockOn(fmt.Sprint("key-", i))))
					time.Sleep(100 * time.Millisecond)
				}
				for range 3 {
					a.during(5*time.Second, outage)
					time.Sleep(12 * time.Second)
				}
				for _, held := range holds {
					must(e.T, context.Cause(held))
				}
			})
		})
	}
}

// peerSharing returns p's Client, at this env's key.
func (e *env) peerSharing(p *peer) *peer { return &peer{Client: p.Client, e: e, tap: p.tap} }

func TestARefusalThatFollowsSuccessIsDoubted(t *testing.T) {
	for name, refuse := range map[string]testenv.Hook{
		"403": forbid, "401": failWith(apierrors.NewUnauthorized("expired")),
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, func(e *env) {
				a, b := e.peer("a"), e.peer("b")
				l := a.lock()
				held := e.acquire(e.Context(), l) // By create, so that it has never patched.
				waiter := e.start(e.Context(), b.lock())
				e.queued("b")
				a.during(time.Second, refuse)
				b.during(2*time.Second, refuse)
				must(e.T, l.Release(held))
				e.granted(waiter)

				claimer := e.at("claimed").peerSharing(a)
				for _, call := range []func() error{
					func() error { return claimer.tryClaim("a", anHour) }, func() error { return claimer.unclaim("a") },
				} {
					a.during(time.Second, refuse)
					must(e.T, call())
				}

				// A refusal that lasts is believed, and then a first one comes at once.
				fresh := e.peer("fresh")
				a.tap.Set(refuse)
				fresh.tap.Set(refuse)
				for i, p := range []*peer{a, a, fresh} {
					start := time.Now()
					_, err := p.lockOn("other").Acquire(e.Context())
					wantAPI(e.T, err, func(err error) bool {
						return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err)
					})
					between(e.T, "time to fail", time.Since(start), 0, map[int]time.Duration{0: 4 * time.Second}[i])
				}
			})
		})
	}
}

func TestReleaseUsesItsWholeTimeLimit(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a", leaselock.WithTTL(5*time.Minute))
		for _, l := range []*leaselock.Lock{a.lock(), a.semaphore(1)} {
			held := e.acquire(e.Context(), l)
			a.during(25*time.Second, unreachable)
			must(e.T, l.Release(held))
			equal(e.T, "holder", e.holder(), "")

			held = e.acquire(e.Context(), l)
			a.during(time.Minute, unreachable)
			start := time.Now()
			wantErr(e.T, l.Release(held), context.DeadlineExceeded)
			equal(e.T, "time to give up", time.Since(start), 30*time.Second)

			// Only this Client knows that the hold has ended.
			a.tap.Set(nil)
			e.busy(e.peer("b").lock(), "a")
			must(e.T, leaselock.TryDo(e.Context(), l, func(ctx context.Context) error {
				_, abandoned := leaselock.Abandoned(ctx)
				equal(e.T, "abandoned", abandoned, false)
				return nil
			}))
		}
	})
}

func TestAWaiterThatCannotReachTheServerSaysSo(t *testing.T) {
	for _, outage := range []testenv.Hook{unreachable, testenv.Call.Swallow} {
		inMemory(t, func(e *env) {
			var log logBook
			a := e.peer("a", leaselock.WithLogger(log.logger()))
			a.tap.Set(outage)
			e.start(e.Context(), a.lock())
			time.Sleep(11 * time.Second)
			log.await(e.T, "Cannot reach", 1)
			time.Sleep(time.Hour)
			if n := strings.Count(log.String(), "Cannot reach"); n < 5 || n > 15 {
				e.Fatalf("%d lines in an hour, want 5 to 15", n)
			}
		})
	}
}

func TestACallThatDoesNotWaitFailsWithinTenSecondsOfAHungServer(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		for _, hung := range []testenv.Hook{e.hang, forVerb("create", e.hang)} {
			a.tap.Set(hung)
			for _, call := range []func() error{
				func() error { return leaselock.TryDo(e.Context(), a.lock(), nothing) },
				func() error { return a.tryClaim("a", anHour) },
				func() error { return a.names().Register(e.Context(), "", "n", app1) },
			} {
				start := time.Now()
				wantErr(e.T, call(), context.DeadlineExceeded)
				between(e.T, "time to fail", time.Since(start), 10*time.Second, 11*time.Second)
			}
		}
	})
}

func TestASlowWaiterIsServedInTurnBesideImpatientRivals(t *testing.T) {
	for name, slow := range map[string]testenv.Hook{
		"far": away(300 * time.Millisecond), "polling": forVerb("watch", forbid),
	} {
		for _, arrives := range []string{"first", "later"} {
			t.Run(name+"/"+arrives, func(t *testing.T) {
				inMemory(t, func(e *env) {
					release, b := e.blocked(), e.peer("slow")
					b.tap.Set(slow)
					var entries, overtaken atomic.Int32
					done := make(chan error)
					wait := func() {
						done <- leaselock.Do(e.within(10*time.Second), b.lock(), func(context.Context) error {
							overtaken.Store(entries.Load())
							return nil
						})
					}
					if arrives == "first" {
						go wait()
						e.queued("slow")
						time.Sleep(2 * time.Second) // It is too old to be handed the Lease.
					}
					ctx, stop := context.WithCancel(e.Context())
					var rivals sync.WaitGroup
					for range 3 {
						p := e.peer("rival")
						p.tap.Set(away(time.Millisecond))
						l := p.lock(leaselock.WithAcquireTimeout(200 * time.Millisecond))
						rivals.Go(func() {
							for ctx.Err() == nil {
								_ = leaselock.Do(ctx, l, func(context.Context) error {
									entries.Add(1)
									time.Sleep(20 * time.Millisecond)
									return nil
								})
							}
						})
					}
					release()
					if arrives == "later" {
						time.Sleep(time.Second)
						go wait()
					}
					err := <-done
					stop()
					rivals.Wait()
					must(e.T, err)
					if arrives == "first" {
						equal(e.T, "times overtaken", overtaken.Load(), 0)
					}
					time.Sleep(10 * time.Second)
				})
			})
		}
	}
}

func TestADeadEntryDoesNotKeepImpatientCallersOut(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		for name, client := range map[string]func() *peer{
			"one-client": sync.OnceValue(func() *peer { return e.peer("b") }), "short-lived-processes": func() *peer {
				return e.peer("b")
			},
		} {
			e.at(name).blocked()()
			e.at(name).plantWaiters(1)
			start := time.Now()
			for leaselock.Do(e.Context(), client().lockOn(name, leaselock.WithAcquireTimeout(200*time.Millisecond)),
				nothing) != nil {
				between(e.T, "time kept out", time.Since(start), 0, 3*time.Second)
			}
		}
	})
}
