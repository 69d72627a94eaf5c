package leaselock_test

import (
	"context"
	"errors"
	"math"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

var anHour = leaselock.WithTTL(time.Hour)

func (p *peer) tryClaim(holder string, opts ...leaselock.Option) error {
	_, err := p.Claim(p.e.Context(), p.e.key, holder, opts...)
	return err
}

func (p *peer) claim(holder string, opts ...leaselock.Option) leaselock.Status {
	p.e.Helper()
	s, err := p.Claim(p.e.Context(), p.e.key, holder, opts...)
	must(p.e.T, err)
	return s
}

func (p *peer) extend(holder string, opts ...leaselock.Option) error {
	_, err := p.Extend(p.e.Context(), p.e.key, holder, opts...)
	return err
}

func (p *peer) unclaim(holder string, opts ...leaselock.Option) error {
	return p.Unclaim(p.e.Context(), p.e.key, holder, opts...)
}

func (p *peer) inspect() leaselock.Status {
	p.e.Helper()
	s, err := p.Inspect(p.e.Context(), p.e.key)
	must(p.e.T, err)
	return s
}

func TestClaimOnTenReconcilesAndUnclaimOnce(t *testing.T) {
	conformance(t, func(e *env) {
		first := e.peer("a").claim("remediation", anHour)
		spec := e.lease().Spec
		equal(e.T, "holder", *spec.HolderIdentity, "remediation")
		equal(e.T, "transitions", *spec.LeaseTransitions, 0)
		sameTime(e.T, "acquireTime", spec.AcquireTime.Time, spec.RenewTime.Time)
		last := first
		for range 10 {
			next := e.peer("a").claim("remediation", anHour) // A new Client each time, as after a restart.
			sameTime(e.T, "acquireTime", next.Acquired, first.Acquired)
			equal(e.T, "renewTime rises", next.Renewed.After(last.Renewed), true)
			last = next
		}
		must(e.T, e.peer("a").unclaim("remediation"))
		if spec := e.lease().Spec; spec.HolderIdentity != nil || spec.RenewTime != nil || spec.AcquireTime != nil {
			e.Fatalf("a free Lease has the spec %v", &spec)
		}
	})
}

func TestBadClaimsMakeNoRequest(t *testing.T) {
	c, ctx := offline(t, anHour), t.Context() // A Client's TTL does not count.
	for says, opts := range map[string][]leaselock.Option{
		"WithTTL and WithoutExpiry":        nil,
		"one of":                           {anHour, leaselock.WithoutExpiry()},
		"WithTTL: 0s":                      {leaselock.WithTTL(0)},
		"exceeds the TTL":                  {anHour, leaselock.WithRenewBelow(2 * time.Hour)},
		"WithoutKeepAlive does not apply":  {anHour, leaselock.WithoutKeepAlive()},
		"WithAcquireTimeout does not":      {anHour, leaselock.WithAcquireTimeout(time.Second)},
		"WithDeleteOnRelease does not app": {anHour, leaselock.WithDeleteOnRelease()},
		"WithTakeoverIf":                   {anHour, leaselock.WithTakeoverIf(nil)},
	} {
		_, err := c.Claim(ctx, fakeKey, "a", opts...)
		wantAPI(t, err, isInvalid, says)
		_, err = c.Extend(ctx, fakeKey, "a", opts...)
		wantAPI(t, err, isInvalid, says)
	}
	_, err := c.Claim(ctx, fakeKey, "", anHour)
	wantAPI(t, err, isInvalid, "holder")
	_, err = c.Inspect(ctx, types.NamespacedName{Namespace: "default", Name: "A"})
	wantAPI(t, err, isInvalid, "SafeName")
	_, err = c.NewLock(fakeKey, leaselock.WithoutExpiry())
	wantAPI(t, err, isInvalid, "give it to Claim, Extend")
	wantAPI(t, c.Unclaim(ctx, fakeKey, "a", anHour), isInvalid, "WithTTL does not apply to Unclaim")
	wantAPI(t, c.ForceRelease(ctx, leaselock.Status{Key: fakeKey, Holder: "a"}), isInvalid, "Inspect")
}

func TestAnothersLiveClaimIsLeftAlone(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a") // One process acts for both holders.
		must(e.T, a.unclaim("two"))
		wantErr(e.T, a.extend("two", anHour), leaselock.ErrNotHeld)
		equal(e.T, "Lease", e.lease(), nil)
		a.claim("one", anHour)
		e.untouched(func() {
			s, err := a.Claim(e.Context(), e.key, "two", anHour)
			equal(e.T, "RetryAfter", wantHeld(e.T, err, "one").RetryAfter, time.Minute)
			equal(e.T, "holder in the Status", s.Holder, "one")
			wantErr(e.T, a.extend("two", anHour), leaselock.ErrNotHeld)
			wantHeld(e.T, a.unclaim("two"), "one")
		})
		must(e.T, a.unclaim("one"))
		e.untouched(func() { must(e.T, a.unclaim("two")) })
	})
}

func TestConcurrentClaims(t *testing.T) {
	everywhere(t, func(e *env) {
		var winners atomic.Int32
		together(20, func(i int) {
			if err := e.peer("a").tryClaim(strconv.Itoa(i), anHour); err == nil {
				winners.Add(1)
			} else if !errors.Is(err, leaselock.ErrHeld) {
				e.Error(err)
			}
		})
		equal(e.T, "winners", winners.Load(), 1)
		holder := e.holder()
		together(20, func(int) {
			if err := e.peer("a").tryClaim(holder, anHour); err != nil {
				e.Error(err)
			}
		})
	})
}

func TestRenewalNeverShortensAClaim(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		long := a.claim("a", anHour)
		between(e.T, "change of expiry", a.claim("a", leaselock.WithTTL(time.Minute)).Expires.Sub(long.Expires),
			-time.Millisecond, 2*time.Second)
		a.claim("a", leaselock.WithoutExpiry(), leaselock.WithRenewBelow(time.Minute))
		equal(e.T, "Expires is zero", a.claim("a", anHour).Expires.IsZero(), true)
		equal(e.T, "duration", *e.lease().Spec.LeaseDurationSeconds, math.MaxInt32)
	})
}

func TestALapsedClaimStartsAnew(t *testing.T) {
	everywhere(t, func(e *env) {
		first := e.peer("a").claim("a", leaselock.WithTTL(time.Second))
		time.Sleep(1100 * time.Millisecond)
		restarted := e.peer("a", leaselock.WithMaxHold(time.Second))
		e.untouched(func() { wantErr(e.T, restarted.extend("a", anHour), leaselock.ErrNotHeld) })
		equal(e.T, "acquireTime moved on", restarted.claim("a", anHour).Acquired.After(first.Acquired), true)
		equal(e.T, "transitions", *e.lease().Spec.LeaseTransitions, 1)
	})
}

func TestAnOverdueClaimIsNotRenewed(t *testing.T) {
	everywhere(t, func(e *env) {
		e.plant(heldSpec("a", 2*time.Hour, time.Hour))
		a := e.peer("a")
		e.untouched(func() {
			wantErr(e.T, a.tryClaim("a", anHour, leaselock.WithMaxHold(time.Minute)), leaselock.ErrOverdue)
			wantErr(e.T, a.extend("a", anHour, leaselock.WithMaxHold(time.Minute)), leaselock.ErrOverdue)
		})
		s := a.claim("a", anHour, leaselock.WithMaxHold(61*time.Minute))
		between(e.T, "RenewAfter", s.RenewAfter, 30*time.Second, time.Minute)
		must(e.T, a.unclaim("a"))
	})
}

func TestStatus(t *testing.T) {
	onFakes(t, func(e *env) {
		a := e.peer("a")
		s := a.inspect()
		if s.Key != e.key || s.Holder != "" || s.Expired || !s.Expires.IsZero() || s.RenewAfter <= 0 {
			e.Fatalf("an absent Lease has the Status %+v", s)
		}
		start := time.Now()
		a.claim("a", leaselock.WithTTL(time.Minute), leaselock.WithLabels(map[string]string{"k": "v"}))
		time.Sleep(20 * time.Second)
		s = a.inspect()
		sameTime(e.T, "Acquired", s.Acquired, start)
		sameTime(e.T, "Renewed", s.Renewed, start)
		sameTime(e.T, "Expires", s.Expires, start.Add(time.Minute))
		equal(e.T, "RenewAfter", s.RenewAfter, 20*time.Second)
		equal(e.T, "label", s.Labels["k"], "v")
		equal(e.T, "Expired", s.Expired, false)

		time.Sleep(40 * time.Second)
		equal(e.T, "Expired", a.inspect().Expired, true)
		equal(e.T, "RenewAfter once expired", a.inspect().RenewAfter, 100*time.Millisecond)
		equal(e.T, "Expired to a newcomer, who allows for skew", e.peer("b").inspect().Expired, false)
		equal(e.T, "RenewAfter without expiry", a.claim("a", leaselock.WithoutExpiry()).RenewAfter, 10*time.Minute)
	})
}

func TestForceReleaseEndsOnlyTheAcquisitionSeen(t *testing.T) {
	conformance(t, func(e *env) {
		a, admin := e.peer("a"), e.peer("admin")
		absent := admin.inspect()
		must(e.T, admin.ForceRelease(e.Context(), absent, leaselock.WithDeleteOnRelease()))
		a.claim("a", leaselock.WithoutExpiry())
		seen := admin.inspect()
		a.claim("a", leaselock.WithoutExpiry()) // A renewal does not defeat it.
		must(e.T, admin.ForceRelease(e.Context(), seen))
		wantErr(e.T, a.extend("a", anHour), leaselock.ErrNotHeld)

		a.claim("a", anHour) // The same name, but a later hold.
		e.untouched(func() {
			must(e.T, admin.ForceRelease(e.Context(), seen, leaselock.WithDeleteOnRelease()))
			must(e.T, admin.ForceRelease(e.Context(), absent, leaselock.WithDeleteOnRelease()))
		})
		must(e.T, admin.ForceRelease(e.Context(), admin.inspect(), leaselock.WithDeleteOnRelease()))
		equal(e.T, "Lease", e.lease(), nil)

		l := a.lock()
		held := e.acquire(e.Context(), l)
		must(e.T, admin.ForceRelease(e.Context(), admin.inspect()))
		wantErr(e.T, l.Renew(held), leaselock.ErrLost)
	})
}

func takeOverFrom(holder string) leaselock.Option {
	return leaselock.WithTakeoverIf(func(_ context.Context, held leaselock.Status) (bool, error) {
		return held.Holder == holder, nil
	})
}

func TestTwoWhoSeeTheHolderGoneDoNotBothTakeOver(t *testing.T) {
	everywhere(t, func(e *env) {
		forever := leaselock.WithoutExpiry()
		e.peer("a").claim("deleted", forever)
		boom := errors.New("boom")
		wantErr(e.T, e.peer("c").tryClaim("c", forever,
			leaselock.WithTakeoverIf(func(context.Context, leaselock.Status) (bool, error) { return true, boom })),
			boom)

		err := e.peer("c").tryClaim("c", forever,
			leaselock.WithTakeoverIf(func(_ context.Context, held leaselock.Status) (bool, error) {
				e.peer("b").claim("b", forever, takeOverFrom("deleted")) // B gets in between C's check and C's write.
				return held.Holder == "deleted", nil
			}))
		wantHeld(e.T, err, "b")
		equal(e.T, "holder", e.holder(), "b")
	})
}

func TestLocksAndClaimsExcludeEachOther(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		a.claim("a", anHour)
		l := a.lock(anHour)
		waiter := e.start(e.Context(), l)
		e.waiting(waiter)
		must(e.T, a.unclaim("a"))
		e.granted(waiter)
		e.untouched(func() {
			for _, name := range []string{"a", e.holder()} {
				wantHeld(e.T, a.tryClaim(name, anHour, takeOverFrom("a")), "a")
				wantHeld(e.T, a.unclaim(name), "a")
			}
		})
	})
}

func TestClaimsSurviveLostReplies(t *testing.T) {
	onServers(t, func(e *env) {
		a := e.peer("a")
		a.tap.Once("create", loseReply)
		a.claim("a", anHour)
		a.tap.Once("patch", loseReply)
		must(e.T, a.extend("a", anHour))

		// The Unclaim lands, the holder claims again elsewhere, and the Unclaim is retried.
		for _, releaser := range []*peer{a, e.peer("restarted")} {
			releaser.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
				resp, err := loseReply(c)
				e.peer("elsewhere").claim("a", anHour)
				return resp, err
			})
			must(e.T, releaser.unclaim("a"))
			equal(e.T, "holder", e.holder(), "a")
		}
	})
}

// liveToMedik8s is how its operators judge a Lease, whoever holds it.
func liveToMedik8s(spec coordinationv1.LeaseSpec) bool {
	if spec.RenewTime == nil || spec.LeaseDurationSeconds == nil {
		return false
	}
	age := time.Since(spec.RenewTime.Time)
	return age >= 0 && age <= time.Duration(*spec.LeaseDurationSeconds)*time.Second
}

func TestMedik8sReadsOurLeases(t *testing.T) {
	everywhere(t, func(e *env) {
		node := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: "worker1", UID: "gone-already"}
		a := e.peer("a")
		for _, term := range []leaselock.Option{anHour, leaselock.WithoutExpiry()} {
			s := a.claim("node-maintenance", term, leaselock.WithOwnerReference(node))
			equal(e.T, "owners", len(s.OwnerReferences), 1)
			equal(e.T, "owner", s.OwnerReferences[0], node)
			equal(e.T, "live", liveToMedik8s(e.lease().Spec), true)
			must(e.T, a.unclaim("node-maintenance"))
			equal(e.T, "live once free", liveToMedik8s(e.lease().Spec), false)
		}
		for range 2 {
			must(e.T, a.unclaim("node-maintenance", leaselock.WithDeleteOnRelease()))
			equal(e.T, "Lease", e.lease(), nil)
		}
	})
}

func TestMedik8sLeasesOfAnother(t *testing.T) {
	everywhere(t, func(e *env) {
		for name, age := range map[string]time.Duration{"live": 0, "renewed-in-the-future": -time.Hour} {
			e := e.at(name)
			e.plant(heldSpec("node-maintenance", time.Hour, age))
			e.untouched(func() {
				wantHeld(e.T, e.peer("a").tryClaim("nhc", anHour), "node-maintenance")
				wantHeld(e.T, e.peer("a").unclaim("nhc", leaselock.WithDeleteOnRelease()), "node-maintenance")
			})
		}
		expired := map[int32]*int32{1: nil, 4: ptr.To[int32](3)}
		for want, transitions := range expired {
			spec := heldSpec("node-maintenance", time.Second, 0)
			spec.LeaseTransitions = transitions
			e.at("expired-" + strconv.Itoa(int(want))).plant(spec)
		}
		time.Sleep(3100 * time.Millisecond)
		for want := range expired {
			e := e.at("expired-" + strconv.Itoa(int(want)))
			e.peer("a").claim("nhc", anHour, leaselock.WithMaxClockSkew(0))
			equal(e.T, "transitions", *e.lease().Spec.LeaseTransitions, want)
		}
	})
}

func TestMedik8sLeasesOfOurOwn(t *testing.T) {
	everywhere(t, func(e *env) {
		needed := []leaselock.Option{leaselock.WithTTL(10 * time.Minute), leaselock.WithRenewBelow(10 * time.Minute)}
		for name, damage := range map[string]func(*coordinationv1.LeaseSpec){
			"no-acquire-time": func(s *coordinationv1.LeaseSpec) { s.AcquireTime = nil },
			"no-renew-time":   func(s *coordinationv1.LeaseSpec) { s.RenewTime = nil },
			"no-duration":     func(s *coordinationv1.LeaseSpec) { s.LeaseDurationSeconds = nil },
			"holder-alone": func(s *coordinationv1.LeaseSpec) {
				*s = coordinationv1.LeaseSpec{HolderIdentity: s.HolderIdentity}
			},
		} {
			e, spec := e.at(name), heldSpec("nhc", time.Hour, time.Minute)
			damage(&spec)
			e.plant(spec)
			must(e.T, e.peer("a").extend("nhc", needed...))
			spec = e.lease().Spec
			if !liveToMedik8s(spec) || spec.AcquireTime == nil || *spec.LeaseDurationSeconds > 3600 {
				e.Fatalf("%s is not repaired: %v", name, &spec)
			}
		}

		soon, planted := e.at("ends-too-soon"), heldSpec("nhc", time.Hour, 55*time.Minute)
		soon.plant(planted)
		must(e.T, soon.peer("a").extend("nhc", needed...))
		equal(e.T, "duration", *soon.lease().Spec.LeaseDurationSeconds, 600)
		sameTime(e.T, "acquireTime", soon.lease().Spec.AcquireTime.Time, planted.AcquireTime.Time)

		e.plant(heldSpec("nhc", time.Hour, 45*time.Minute))
		a := e.peer("a")
		e.untouched(func() { must(e.T, a.extend("nhc", needed...)) })
		equal(e.T, "writes", a.tap.Writes(), 0)
	})
}

func TestUnclaimDeletesOnlyWhatItFreed(t *testing.T) {
	e := onServer(t)
	a := e.peer("a")
	a.claim("a", anHour)
	a.tap.Once("delete", func(c testenv.Call) (*http.Response, error) {
		e.peer("b").claim("b", anHour)
		return c.Send()
	})
	must(t, a.unclaim("a", leaselock.WithDeleteOnRelease()))
	equal(t, "holder", e.holder(), "b")
}

func TestAClaimWithoutExpiryOutlastsYears(t *testing.T) {
	onFakes(t, func(e *env) {
		b := e.peer("b")
		e.peer("a").claim("machine-0", leaselock.WithoutExpiry())
		for range 2 {
			wantHeld(e.T, b.tryClaim("machine-1", leaselock.WithoutExpiry()), "machine-0")
			time.Sleep(100 * 365 * 24 * time.Hour)
		}
	})
}
