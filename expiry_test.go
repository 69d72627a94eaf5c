package leaselock_test

import (
	"context"
	"math"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock"
)

func TestADeadHolderIsOutwaitedByItsOwnTTL(t *testing.T) {
	onFakes(t, func(e *env) {
		e.plant(heldSpec("dead", 50*time.Second, 0))
		start := time.Now()
		e.acquire(e.Context(), e.peer("b").lock(leaselock.WithTTL(5*time.Second)))
		equal(e.T, "wait", time.Since(start), 50*time.Second)
	})
}

func TestTheHoldersTTLIsHonoured(t *testing.T) {
	inMemory(t, func(e *env) {
		e.acquire(e.Context(), e.peer("a").lock(leaselock.WithTTL(time.Minute), leaselock.WithoutKeepAlive()))
		b := e.peer("b", leaselock.WithTTL(time.Second), leaselock.WithMaxClockSkew(0))
		_, err := b.lock().Acquire(e.within(3 * time.Second))
		between(e.T, "RetryAfter", wantHeld(e.T, err, "a").RetryAfter, 30*time.Second, time.Minute)
	})
}

func TestSightingsAddUpAcrossCalls(t *testing.T) {
	everywhere(t, func(e *env) {
		e.plant(heldSpec("dead", 2*time.Second, 0))
		b := e.peer("b", leaselock.WithMaxClockSkew(math.MaxInt64))
		_, err := b.lock().TryAcquire(e.Context())
		time.Sleep(wantHeld(e.T, err, "dead").RetryAfter)
		e.busy(e.peer("c").lock(), "dead")
		held, err := b.lock().TryAcquire(e.Context())
		must(e.T, err)
		must(e.T, b.lock().Release(held))
	})
}

func TestALongDeadLockIsTakenAtFirstSight(t *testing.T) {
	everywhere(t, func(e *env) {
		e.plant(heldSpec("dead", time.Second, 0))
		time.Sleep(3100 * time.Millisecond) // The TTL, and a second of truncation on either side.
		e.busy(e.peer("default allowance").lock(), "dead")
		e.busy(e.peer("rule off", leaselock.WithMaxClockSkew(math.MaxInt64)).lock(), "dead")
		l := e.peer("b", leaselock.WithMaxClockSkew(0)).lock()
		held, err := l.TryAcquire(e.Context())
		must(e.T, err)
		must(e.T, l.Release(held))
	})
}

func TestTheServersTimeOutranksTheHolders(t *testing.T) {
	onServers(t, func(e *env) {
		e.plant(heldSpec("an hour slow", 15*time.Second, time.Hour))
		e.busy(e.peer("b").lock(), "an hour slow")
	})
}

func TestAHolderWithNoDurationNeverExpires(t *testing.T) {
	onFakes(t, func(e *env) {
		e.plant(coordinationv1.LeaseSpec{HolderIdentity: ptr.To("forever"), RenewTime: ago(time.Hour)})
		_, err := e.peer("b").lock().Acquire(e.within(time.Hour))
		wantHeld(e.T, err, "forever")
	})
}

// oddSpecs returns every combination of missing and extreme fields. A server refuses those that are not valid.
func oddSpecs(valid bool) []coordinationv1.LeaseSpec {
	durations, counts := []*int32{nil, ptr.To[int32](math.MaxInt32), ptr.To[int32](60)}, []*int32{
		nil, ptr.To[int32](math.MaxInt32),
	}
	if !valid {
		durations, counts = append(durations, ptr.To[int32](0), ptr.To[int32](math.MinInt32)), append(counts,
			ptr.To[int32](-1))
	}
	times := []*metav1.MicroTime{
		nil, {}, {Time: time.Unix(0, 0)}, {Time: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)},
	}
	var specs []coordinationv1.LeaseSpec
	for _, holder := range []*string{nil, ptr.To(""), ptr.To("other")} {
		for _, duration := range durations {
			for _, count := range counts {
				for i := range len(times) * len(times) {
					specs = append(specs, coordinationv1.LeaseSpec{
						HolderIdentity: holder, LeaseDurationSeconds: duration, LeaseTransitions: count,
						AcquireTime: times[i/len(times)], RenewTime: times[i%len(times)],
					})
				}
			}
		}
	}
	return specs
}

func TestAnyStoredSpecIsHandled(t *testing.T) {
	check := func(e *env) {
		l := e.peer("a").lock()
		for _, spec := range oddSpecs(e.plane != nil) {
			e.plant(spec)
			held, err := l.TryAcquire(e.Context())
			free := ptr.Deref(spec.HolderIdentity, "") == ""
			endless := ptr.Deref(spec.LeaseDurationSeconds, math.MaxInt32) == math.MaxInt32
			switch {
			case err == nil && (free || !endless && e.plane == nil):
				above(e.T, "token", token(held), 0)
				must(e.T, l.Release(held))
			case free || err == nil:
				e.Fatalf("TryAcquire of %v: %v", &spec, err)
			default:
				wantHeld(e.T, err, "other")
			}
			e.remove()
			time.Sleep(time.Microsecond)
		}
	}
	t.Run("fake", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { check(fakes["SimpleClientset"](t)) })
	})
	t.Run("server", func(t *testing.T) { check(onServer(t)) })
}

func TestATimelessHoldThatCameBackIsANewOne(t *testing.T) {
	e := onServer(t)
	e.plant(coordinationv1.LeaseSpec{HolderIdentity: ptr.To("other"), LeaseDurationSeconds: ptr.To[int32](2)})
	l := e.peer("b").lock()
	e.busy(l, "other")
	time.Sleep(2 * time.Second)
	for _, holder := range []string{"", "other"} {
		e.edit(func(l *coordinationv1.Lease) { l.Spec.HolderIdentity = &holder })
	}
	e.busy(l, "other")
	e.acquire(context.Background(), l)
}
