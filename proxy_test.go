package leaselock_test

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test answers that do not come from the API server.

func answer(code int) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) { return c.Answer(code, "no backend") }
}

func TestAProxysAnswerProvesNothing(t *testing.T) {
	test := func(e *env, proxy testenv.Hook) {
		a, claimed := e.peer("a", anHour), e.at("claimed").peer("a")
		l, names := a.lock(), a.names()
		held := e.acquire(e.Context(), l)
		claimed.claim("a", anHour)
		must(e.T, names.Register(e.Context(), "", "the-name", app1))
		for _, call := range []func(){
			func() { equal(e.T, "holder by Inspect", a.inspect().Holder, "a") },
			func() { must(e.T, l.Renew(held)) },
			func() { must(e.T, l.Release(held)) },
			func() { must(e.T, claimed.extend("a", anHour)) },
			func() { must(e.T, claimed.unclaim("a")) },
			func() { wantAPI(e.T, names.Register(e.Context(), "", "the-name", app2), apierrors.IsAlreadyExists) },
			func() { must(e.T, names.Deregister(e.Context(), "", "the-name", app1)) },
		} {
			a.during(500*time.Millisecond, proxy)
			claimed.during(500*time.Millisecond, proxy)
			call()
		}
		equal(e.T, "holders", e.holder()+claimed.e.holder()+e.at(theNameLease).holder(), "")
	}
	for _, code := range []int{200, 400, 403, 404, 409, 410, 422, 502} {
		t.Run(strconv.Itoa(code), func(t *testing.T) { inMemory(t, func(e *env) { test(e, answer(code)) }) })
	}
	t.Run("a server that does not serve Leases yet", func(t *testing.T) {
		inMemory(t, func(e *env) {
			test(e, failWith(apierrors.NewGenericServerResponse(http.StatusNotFound, "", leasesResource, "", "",
				0, false)))
		})
	})
	onServers(t, func(e *env) { test(e, answer(http.StatusNotFound)) })
}

func TestAProxys404ThatLastsIsAnErrorAndNoAbsence(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		a.claim("a", anHour)
		a.tap.Set(answer(http.StatusNotFound))
		wantAPI(e.T, a.unclaim("a"), failed, "proxy")
		_, err := a.names().Owner(e.Context(), "", "the-name")
		wantAPI(e.T, err, func(err error) bool { return err != nil && !apierrors.IsNotFound(err) }, "proxy")
		wantAPI(e.T, a.names().TryLock(e.Context(), "", "the-name"), func(err error) bool {
			return err != nil && !apierrors.IsNotFound(err)
		})
	})
}

func TestNoSingleWrongClockGivesTwoHolders(t *testing.T) {
	for name, clocks := range map[string][2]testenv.Clocks{ // The holder's, and the contender's.
		"the contender's node is ahead":   {{}, {Node: time.Hour}},
		"the contender's proxy is ahead":  {{}, {Proxy: time.Hour}},
		"the contender's server is ahead": {{}, {Server: time.Hour}},
		"the holder's node is behind":     {{Node: -time.Hour}, {}},
		"the holder's proxy is behind":    {{Proxy: -time.Hour}, {}},
		"the holder's server is behind":   {{Server: -time.Hour}, {}},
	} {
		for _, constructor := range []string{"NewForConfig", "NewForClientset"} {
			t.Run(name+"/"+constructor, func(t *testing.T) {
				inMemory(t, func(e *env) {
					e.connect = constructors[constructor]
					with := func(e *env, identity string, ahead testenv.Clocks) *peer {
						return e.peerAs(testenv.Port{Store: e.port.Store, Ahead: ahead}.Config(), identity)
					}
					shared, claimed := e.at("shared"), e.at("claimed")
					e.acquire(e.Context(), with(e, "a", clocks[0]).lock())
					e.acquire(e.Context(), with(shared, "a", clocks[0]).reader())
					with(claimed, "a", clocks[0]).claim("a", leaselock.WithTTL(time.Minute))
					equal(e.T, "pruned", with(e, "b", clocks[1]).prune(nil, 0), 0)
					pruner := with(e, "b", clocks[1])
					pruner.tap.Set(forVerb("patch", forbid))
					equal(e.T, "pruned without the right to patch", pruner.prune(nil, 0), 0)
					for _, e := range []*env{e, shared, claimed} {
						e.busy(with(e, "b", clocks[1]).lock(), "a")
						wantHeld(e.T, with(e, "b", clocks[1]).tryClaim("b", anHour), "a")
					}
				})
			})
		}
	}
}

func TestAProxysDateDoesNotEndAHold(t *testing.T) {
	forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
		a, b := newOwner("a", 15*time.Second), newOwner("b", time.Hour)
		b.tap.Set(func(c testenv.Call) (*http.Response, error) {
			resp, err := c.Send()
			if err == nil {
				resp.Header.Set("Date", time.Now().Add(time.Minute).UTC().Format(http.TimeFormat))
			}
			return resp, err
		})
		must(e.T, a.try())
		wantHeld(e.T, b.try(), "a")
		must(e.T, a.release())
		must(e.T, b.try())
		between(e.T, "the age of its renewTime",
			time.Since(e.lease().Spec.RenewTime.Time), -2*time.Second, 20*time.Second)
	})
}

func TestAWriteThatClientGoRepeatsIsRecognised(t *testing.T) {
	onServers(t, func(e *env) {
		landThenRetryAfter := func(c testenv.Call) (*http.Response, error) {
			c.Land()
			resp, err := c.Fail(apierrors.NewServiceUnavailable("try again"))
			resp.Header.Set("Retry-After", "0")
			return resp, err
		}
		a := e.peer("a")
		names, l := a.names(), a.lock(anHour)
		a.tap.Once("create", landThenRetryAfter)
		must(e.T, names.Register(e.Context(), "", "the-name", app1))
		a.tap.Once("create", landThenRetryAfter)
		held := e.acquire(e.Context(), l)
		for _, call := range []func() error{
			func() error { return l.Release(held) },
			func() error { return a.tryClaim("a", anHour) },
			func() error { return a.unclaim("a") },
			func() error { return names.TryLock(e.Context(), "", "the-name") },
			func() error { return names.Unlock(e.Context(), "", "the-name") },
		} {
			a.tap.Once("patch", landThenRetryAfter)
			must(e.T, call())
		}
	})
}

func TestAServerThatTakesOnlyJSON(t *testing.T) {
	e := onServer(t)
	cfg := e.plane.Config()
	cfg.ContentConfig = rest.ContentConfig{ContentType: runtime.ContentTypeJSON}
	a := e.peerAs(cfg, "a")
	a.tap.Set(func(c testenv.Call) (*http.Response, error) {
		if strings.Contains(c.Req.Header.Get("Content-Type")+c.Req.Header.Get("Accept"), "protobuf") {
			return c.Answer(http.StatusUnsupportedMediaType, "only JSON")
		}
		return c.Send()
	})
	must(t, leaselock.Do(e.Context(), a.lockOn("new", leaselock.WithDeleteOnRelease()), nothing))
	e.handOver(a, func() {})
}

func TestAFailedTestInOtherWordsLeadsToARead(t *testing.T) {
	for name, reworded := range map[string]error{
		"plain":    errors.New("the patch does not match"),
		"400":      apierrors.NewBadRequest("no match"),
		"conflict": apierrors.NewConflict(leasesResource, "pool", errors.New("no match")),
		"500":      apierrors.NewInternalError(errors.New("no match")),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				e := controllerEnv(t, controllerfake.NewClientBuilder().WithInterceptorFuncs(interceptor.Funcs{
					Patch: func(
						ctx context.Context, c client.WithWatch, obj client.Object, p client.Patch,
						opts ...client.PatchOption,
					) error {
						if p.Type() == types.JSONPatchType && c.Patch(ctx, obj, p, opts...) != nil {
							return reworded
						}
						return nil
					},
				}).Build())
				a, b := e.peer("a"), e.peer("b")
				for _, p := range []*peer{a, b, a, b} { // Each finds its memory of the Lease stale.
					must(t, leaselock.TryDo(e.Context(), p.lock(), nothing))
				}
				a.claim("a", anHour)
				wantHeld(t, b.tryClaim("b", anHour), "a")
			})
		})
	}
}

func TestAClientThatMayNotAskTheTimeWaits(t *testing.T) {
	inMemory(t, func(e *env) {
		e.plant(heldSpec("dead", 10*time.Second, 0))
		time.Sleep(time.Hour)
		e.connect = constructors["NewForClientset"]
		b := e.peer("b")
		b.tap.Set(func(c testenv.Call) (*http.Response, error) {
			if c.Req.URL.Query().Has("dryRun") {
				return c.Fail(apierrors.NewForbidden(leasesResource, "pool", errors.New("denied by a policy")))
			}
			return c.Send()
		})
		start := time.Now()
		e.acquire(e.Context(), b.lock())
		equal(e.T, "the wait", time.Since(start), 10*time.Second)
	})
}
