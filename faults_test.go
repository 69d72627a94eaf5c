package leaselock_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

var manyKeys = flag.Int("keys", 100, "how many keys to race clean-up on")

// owner is a Lock or a Claim, for the faults that apply to both.
type owner struct {
	*peer
	name                string
	try, renew, release func() error
}

// An ownerTest makes owners by name and TTL. Each has a Client of its own.
type ownerTest func(e *env, newOwner func(name string, ttl time.Duration) owner)

// forBoth runs test on a real server, once for Locks and once for Claims.
func forBoth(t *testing.T, test ownerTest) {
	t.Helper()
	t.Parallel()
	t.Run("Lock", func(t *testing.T) { withLocks(onServer(t), test) })
	t.Run("Claim", func(t *testing.T) { withClaims(onServer(t), test) })
}

// forBothInMemory is forBoth in virtual time.
func forBothInMemory(t *testing.T, test ownerTest) {
	t.Helper()
	t.Run("Lock", func(t *testing.T) { inMemory(t, func(e *env) { withLocks(e, test) }) })
	t.Run("Claim", func(t *testing.T) { inMemory(t, func(e *env) { withClaims(e, test) }) })
}

func withLocks(e *env, test ownerTest) {
	test(e, func(name string, ttl time.Duration) owner {
		p := e.peer(name)
		l := p.lock(leaselock.WithTTL(ttl), leaselock.WithoutKeepAlive())
		held := e.Context()
		e.Cleanup(func() {
			p.tap.Set(nil)
			_ = l.Release(held)
		})
		return owner{
			peer: p, name: name,
			try: func() (err error) {
				held, err = l.TryAcquire(e.Context())
				return err
			},
			renew:   func() error { return l.Renew(held) },
			release: func() error { return l.Release(held) },
		}
	})
}

func withClaims(e *env, test ownerTest) {
	test(e, func(name string, ttl time.Duration) owner {
		p := e.peer(name)
		return owner{
			peer: p, name: name,
			try:     func() error { return p.tryClaim(name, leaselock.WithTTL(ttl)) },
			renew:   func() error { return p.extend(name, leaselock.WithTTL(ttl)) },
			release: func() error { return p.unclaim(name) },
		}
	})
}

func saysItIsOver(err error) bool {
	return errors.Is(err, leaselock.ErrLost) || errors.Is(err, leaselock.ErrNotHeld)
}

// record keeps the owner's next request with this verb, to be delivered again.
func (o owner) record(verb string) <-chan testenv.Call {
	kept := make(chan testenv.Call, 1)
	o.tap.Once(verb, func(c testenv.Call) (*http.Response, error) {
		kept <- c
		return c.Send()
	})
	return kept
}

func TestTheLoserOfAWriteRaceNeverReportsSuccess(t *testing.T) {
	forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
		a, b := newOwner("a", time.Hour), newOwner("b", time.Hour)
		for _, verb := range []string{"create", "patch"} {
			for _, then := range []testenv.Hook{testenv.Call.Send, loseReply, unreachable} {
				if verb == "create" && e.lease() != nil {
					e.remove()
					a = newOwner("a", time.Hour)
				}
				a.inspect()
				a.tap.Once(verb, func(c testenv.Call) (*http.Response, error) {
					if err := b.try(); err != nil {
						e.Error(err)
					}
					return then(c)
				})
				wantHeld(e.T, a.try(), "b")
				e.untouched(func() { wantAPI(e.T, a.release(), failed) })
				must(e.T, b.release())
			}
		}
	})
}

func TestLateDuplicatesDoNothing(t *testing.T) {
	forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
		e.plant(coordinationv1.LeaseSpec{})
		a := newOwner("a", time.Hour)
		var late []testenv.Call
		for _, step := range []func() error{a.try, a.renew, a.renew, a.release, a.try} {
			kept := a.record("patch")
			must(e.T, step())
			late = append(late, <-kept)
			e.untouched(func() {
				for _, c := range late {
					c.Land()
				}
			})
		}
		must(e.T, a.renew())
	})
}

func TestARenewalAroundAReleaseNeverRevivesTheHold(t *testing.T) {
	forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
		a := newOwner("a", time.Hour)
		for _, renewalFirst := range []bool{true, false} {
			must(e.T, a.try())
			delayed := make(chan testenv.Call, 10)
			a.tap.Set(func(c testenv.Call) (*http.Response, error) {
				delayed <- c
				return unreachable(c)
			})
			wantAPI(e.T, a.renew(), failed)
			renewal := <-delayed
			a.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
				if renewalFirst {
					renewal.Land()
				}
				return c.Send()
			})
			must(e.T, a.release())
			renewal.Land()
			equal(e.T, "holder", e.holder(), "")
		}
	})
}

// slowServer makes the server's clock look behind by d, which is what a local clock that is ahead sees.
// Stored spec times are left alone, since the library does not rest on them.
func slowServer(d time.Duration) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) {
		resp, err := c.Send()
		if err != nil {
			return nil, err
		}
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		if lease := (&coordinationv1.Lease{}); runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), body,
			lease) == nil {
			for _, entry := range lease.ManagedFields {
				entry.Time.Time = entry.Time.Add(-d)
			}
			body, err = runtime.Encode(scheme.Codecs.LegacyCodec(coordinationv1.SchemeGroupVersion), lease)
			resp.Header.Set("Content-Type", runtime.ContentTypeJSON)
		}
		resp.Header.Set("Date", time.Now().Add(-d).UTC().Format(http.TimeFormat))
		resp.Body, resp.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
		return resp, err
	}
}

func TestAClockThatIsAnHourOff(t *testing.T) {
	for _, wrong := range []string{"holder", "contender"} {
		for _, off := range []time.Duration{time.Hour, -time.Hour} {
			t.Run(wrong+" "+off.String(), func(t *testing.T) {
				forBothInMemory(t, func(e *env, newOwner func(string, time.Duration) owner) {
					a, b := newOwner("holder", 6*time.Second), newOwner("contender", time.Hour)
					map[string]owner{a.name: a, b.name: b}[wrong].tap.Set(slowServer(off))
					must(e.T, a.try())
					must(e.T, a.renew())
					retryAfter := wantHeld(e.T, b.try(), "holder").RetryAfter
					between(e.T, "RetryAfter", retryAfter, 5*time.Second, 6*time.Second)
					time.Sleep(retryAfter) // The holder has died.
					must(e.T, b.try())
				})
			})
		}
	}
}

func TestAShortTTLDoesNotShortenALongOne(t *testing.T) {
	forBothInMemory(t, func(e *env, newOwner func(string, time.Duration) owner) {
		b := newOwner("b", time.Second)
		must(e.T, newOwner("a", time.Minute).try())
		wantHeld(e.T, b.try(), "a")
		time.Sleep(2 * time.Second)
		wantHeld(e.T, b.try(), "a")
	})
}

func TestAHolderThatSleptPastItsTTLIsTold(t *testing.T) {
	forBothInMemory(t, func(e *env, newOwner func(string, time.Duration) owner) {
		a, b := newOwner("a", 2*time.Second), newOwner("b", time.Hour)
		must(e.T, a.try())
		time.Sleep(wantHeld(e.T, b.try(), "a").RetryAfter)
		must(e.T, b.try())
		e.untouched(func() {
			wantAPI(e.T, a.renew(), saysItIsOver)
			wantAPI(e.T, a.release(), failed)
		})
	})
}

// frozenReads answers every read with the reply to the first.
func frozenReads() testenv.Hook {
	var once sync.Once
	var first http.Response
	var body []byte
	return func(c testenv.Call) (*http.Response, error) {
		if c.Verb != "get" {
			return c.Send()
		}
		once.Do(func() {
			if resp, err := c.Send(); err == nil {
				defer resp.Body.Close()
				first = *resp
				body, _ = io.ReadAll(resp.Body)
			}
		})
		resp := first
		resp.Body = io.NopCloser(bytes.NewReader(body))
		return &resp, nil
	}
}

func TestFrozenReadsNeverMakeTwoHolders(t *testing.T) {
	for _, frozenAt := range []string{"absent", "free"} {
		t.Run(frozenAt, func(t *testing.T) {
			forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
				if frozenAt == "free" {
					e.plant(coordinationv1.LeaseSpec{})
				}
				a, b := newOwner("a", time.Hour), newOwner("b", time.Hour)
				for _, o := range []owner{a, b} {
					o.tap.Set(frozenReads())
					o.inspect()
				}
				must(e.T, a.try())
				must(e.T, a.renew())
				e.untouched(func() { wantAPI(e.T, b.try(), apierrors.IsConflict) })
				must(e.T, a.release())
				equal(e.T, "holder", e.holder(), "")
			})
		})
	}
}

func TestALeaseDeletedAndMadeAgainIsNotOverwritten(t *testing.T) {
	forBoth(t, func(e *env, newOwner func(string, time.Duration) owner) {
		a, b := newOwner("a", time.Hour), newOwner("b", time.Hour)
		must(e.T, a.try())
		e.remove()
		must(e.T, b.try())
		e.untouched(func() {
			wantAPI(e.T, a.renew(), saysItIsOver)
			wantAPI(e.T, a.release(), failed)
		})
	})
}

func TestKeepAliveNoticesADeletedLease(t *testing.T) {
	inMemory(t, func(e *env) {
		held := e.acquire(e.Context(), e.peer("a").lock(leaselock.WithTTL(3*time.Second)))
		e.remove()
		e.lost(held)
		equal(e.T, "Lease", e.lease(), nil)
		above(e.T, "the next token", token(e.acquire(e.Context(), e.peer("b").lock())), token(held))
	})
}

func TestAClaimEndsWithItsContextWhenRequestsHang(t *testing.T) {
	onServers(t, func(e *env) {
		a := e.peer("a")
		a.tap.Set(e.hang)
		_, err := a.Claim(e.within(time.Second), e.key, "a", anHour)
		wantErr(e.T, err, context.DeadlineExceeded)
	})
}

func TestASlowGrantIsRenewedBeforeItIsHandedOver(t *testing.T) {
	inMemory(t, func(e *env) {
		a := e.peer("a")
		a.tap.Once("create", func(c testenv.Call) (*http.Response, error) {
			defer time.Sleep(2500 * time.Millisecond)
			return c.Send()
		})
		e.acquire(e.Context(), a.lock(leaselock.WithTTL(6*time.Second), leaselock.WithoutKeepAlive()))
		spec := e.lease().Spec
		above(e.T, "time from the grant to the last renewal", spec.RenewTime.Sub(spec.AcquireTime.Time), 2*time.Second)
	})
}

func TestClaimsMeetPermanentErrorsAtOnce(t *testing.T) {
	e := onServer(t)
	verbs := []string{"get", "create", "patch", "delete"}
	for i, denied := range verbs {
		a := e.at(denied).peerAs(
			e.plane.User(t, e.key.Namespace, testenv.LeaseRule(slices.Delete(slices.Clone(verbs), i, i+1)...)), "a")
		err := errors.Join(a.tryClaim("a", anHour), a.unclaim("a", leaselock.WithDeleteOnRelease()))
		wantAPI(t, err, apierrors.IsForbidden, "needs the verb "+strconv.Quote(denied))
	}
	e.plant(coordinationv1.LeaseSpec{})
	e.terminate()
	e.peer("a").claim("a", anHour)
	wantAPI(t, e.at("new").peer("a").tryClaim("a", anHour), isTerminating, "namespace is terminating")
}

func TestHundredsOfPodsAllFinishOnABoundedNumberOfRequests(t *testing.T) {
	inMemory(t, func(e *env) {
		peers, locks := make([]*peer, 200), make([]*leaselock.Lock, 200)
		for i := range peers {
			peers[i] = e.peer("pod")
			peers[i].tap.Set(away(time.Millisecond))
			locks[i] = peers[i].lock()
		}
		e.contend(&section{}, 1, locks...)
		requests := 0
		for _, p := range peers {
			requests += p.tap.Count()
		}
		atMost(e.T, "requests for each", requests/len(peers), 15)
		time.Sleep(time.Second)
	})
}

func TestCleanUpRacingAcquisitionOnManyKeys(t *testing.T) {
	e := serverEnv(t)
	const workers = 16
	a, b := e.peer("a"), e.peer("b")
	var next atomic.Int32
	together(workers, func(int) {
		for n := int(next.Add(1)); n <= *manyKeys && !t.Failed(); n = int(next.Add(1)) {
			key := e.at("key-" + strconv.Itoa(n)).key
			together(2, func(i int) {
				// A release fails if the hold has been deleted under it.
				var err error
				if p := []*peer{a, b}[i]; i == 1 && n%2 == 0 {
					_, err = p.Claim(e.Context(), key, "b", anHour)
					if err == nil {
						_, err = p.Extend(e.Context(), key, "b", anHour)
						err = errors.Join(err, p.Unclaim(e.Context(), key, "b", leaselock.WithDeleteOnRelease()))
					}
				} else {
					l := p.lockOn(key.Name, leaselock.WithDeleteOnRelease())
					var held context.Context
					held, err = l.TryAcquire(e.Context())
					if err == nil {
						err = l.Release(held)
					}
				}
				if err != nil && !errors.Is(err, leaselock.ErrHeld) {
					t.Error(err)
				}
			})
		}
	})
	left, err := e.plane.Clientset().CoordinationV1().Leases(e.key.Namespace).List(e.Context(), metav1.ListOptions{})
	must(t, err)
	equal(t, "Leases left", len(left.Items), 0)
}

func TestHostileTextStaysText(t *testing.T) {
	everywhere(t, func(e *env) {
		for _, text := range []string{
			`"},{"op":"remove","path":"/spec"},{"x":"`,
			`\`, `null`, "~0/~1", "<&>\u2028\u2029", "\x00\b\f\n\x7f", "a_b c:d", "é\U0001F512\uFFFD",
			"free:2000-01-01T00:00:00Z", "leaselock-delete_0",
		} {
			note := leaselock.WithAnnotations(map[string]string{"note": text})
			a := e.peer(text, note)
			a.claim(text, anHour)
			must(e.T, e.peer("restarted").extend(text, anHour))
			equal(e.T, "holder", e.holder(), text)
			equal(e.T, "annotation", e.lease().Annotations["note"], text)

			l := a.lock()
			waiter := e.start(e.Context(), l)
			e.queued(text)
			must(e.T, a.ForceRelease(e.Context(), a.inspect()))
			held := e.granted(waiter)
			e.busy(e.peer("b").lock(), text)
			must(e.T, l.Renew(held))
			must(e.T, l.Release(held))
		}
	})
}
