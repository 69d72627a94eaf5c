package record_test

import (
	"fmt"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock/internal/record"
)

const second = time.Second

// held returns a Lease whose holder wrote this long before the epoch.
func held(holder string, ttl int32, ago time.Duration, annotations map[string]string) *coordinationv1.Lease {
	then := &metav1.MicroTime{Time: epoch.Add(-ago)}
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Annotations: annotations},
		Spec: coordinationv1.LeaseSpec{
			HolderIdentity: &holder, LeaseDurationSeconds: &ttl, AcquireTime: then, RenewTime: then,
		},
	}
}

// group returns a Lease with these shares, and a duration of 30 s.
func group(shares map[int]string) *coordinationv1.Lease {
	annotations := map[string]string{"leaselock/hold": "lock:leaselock-shares_g0"}
	for slot, text := range shares {
		annotations[fmt.Sprintf("leaselock/share-%02d", slot)] = text
	}
	return held("leaselock-shares_g0", 30, 0, annotations)
}

func share(limit, ttl int) string {
	return fmt.Sprintf(`{"kind":"claim","holder":"a","limit":%d,"ttl":%d,"acquired":%d,"renewed":%[3]d}`,
		limit, ttl, epoch.UnixMicro())
}

func withTerms(lease *coordinationv1.Lease, terms string) *coordinationv1.Lease {
	lease.Annotations = map[string]string{
		"leaselock/hold":  "claim:" + *lease.Spec.HolderIdentity,
		"leaselock/terms": fmt.Sprintf(`{"acquired":%d,%s}`, lease.Spec.AcquireTime.UnixMicro(), terms),
	}
	return lease
}

func TestFits(t *testing.T) {
	for _, c := range []struct {
		limits []int
		want   bool
	}{
		{[]int{0}, true}, {[]int{1}, true}, {[]int{2, 2}, true}, {[]int{64, 3, 64}, true},
		{[]int{0, 0}, false}, {[]int{0, 64}, false}, {[]int{1, 64}, false}, {[]int{2, 2, 2}, false},
		{[]int{8, 8, 2}, false},
	} {
		if got := record.Fits(c.limits); got != c.want {
			t.Errorf("Fits(%v) = %v, want %v", c.limits, got, c.want)
		}
	}
}

func TestUntilAdmitted(t *testing.T) {
	terminating := held("", 15, 0, nil)
	terminating.DeletionTimestamp = &metav1.Time{Time: epoch}
	for _, c := range []struct {
		name      string
		lease     *coordinationv1.Lease
		unchanged time.Duration
		limits    []int
		want      time.Duration
	}{
		{"free", held("", 15, 0, nil), 3 * second, []int{0}, -3 * second},
		{"terminating", terminating, 0, []int{0}, record.Forever},
		{"two writers together", held("", 15, 0, nil), 0, []int{0, 0}, record.Forever},
		{"held", held("a", 15, 0, nil), 4 * second, []int{64}, 11 * second},
		{"outwaited", held("a", 15, 0, nil), 17 * second, []int{0}, -2 * second},
		{"old by the wall clock", held("a", 15, time.Minute, nil), 0, []int{0}, -44 * second},
		{"old by the server's clock alone", withTerms(held("a", 15, time.Minute, nil),
			`"ttl":15,"clockAhead":60`), 0, []int{0}, 15 * second},
		{"a duration that was lowered", withTerms(held("a", 2, 0, nil), `"ttl":60`), 0, []int{0}, 60 * second},
		{"the terms of an earlier hold", withTerms(held("a", 2, 0, nil),
			`"ttl":60,"transitions":7`), 0, []int{0}, 2 * second},
		{"a duration that was inherited", &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{
				Annotations: map[string]string{"leaselock/hold": "free:2025-01-01T00:00:00Z"},
			},
			Spec: coordinationv1.LeaseSpec{
				HolderIdentity: ptr.To("terraform"), LeaseDurationSeconds: ptr.To[int32](15),
			},
		}, time.Hour, []int{0}, record.Forever},
		{"room among shares", group(map[int]string{0: share(3, 30), 2: share(3, 10)}), second, []int{3}, -second},
		{
			"the shortest share must go",
			group(map[int]string{0: share(3, 30), 2: share(3, 10)}), 0, []int{2}, 10 * second,
		},
		{"room for one of two", group(map[int]string{0: share(3, 30), 2: share(3, 10)}), 0, []int{3, 3}, 10 * second},
		{"the lowest limit must go", group(map[int]string{0: share(1, 20)}), 0, []int{64}, 20 * second},
		{"a writer waits for all", group(map[int]string{0: share(3, 30), 2: share(3, 10)}), 0, []int{0}, 30 * second},
		{"an unreadable share", group(map[int]string{9: "{"}), 0, []int{64}, 30 * second},
		{"a group with no shares", group(nil), 0, []int{0}, 0},
		{"shares that the spec does not name", held("", 15, 0,
			group(map[int]string{0: share(1, 30)}).Annotations), 0, []int{0}, 0},
	} {
		if got := read(c.lease, c.unchanged).UntilAdmitted(c.limits...); got != c.want {
			t.Errorf("%s: UntilAdmitted(%v) = %v, want %v", c.name, c.limits, got, c.want)
		}
	}
}

func TestSightingsCountEachShareByItself(t *testing.T) {
	before := record.Parse(group(map[int]string{0: share(2, 30), 1: share(2, 10)}))
	now := record.Parse(group(map[int]string{0: share(2, 20), 1: share(2, 10)}))
	r := record.Reading{
		Record: now, Now: at(epoch), Skew: time.Hour,
		Seen: record.Sight(now, epoch).After(record.Sight(before, epoch.Add(-7*second))),
	}
	if got := fmt.Sprint(r.UntilExpired(r.Holdings[0]), r.UntilExpired(r.Holdings[1])); got != "20s 3s" {
		t.Errorf("the shares expire in %s, want 20s 3s", got)
	}
}

func TestAReplyCountsOnlyForWhatItShows(t *testing.T) {
	free := held("", 15, 0, nil)
	w := take(t, read(free, 0), record.Hold{Kind: record.Lock, Holder: "a_1", TTL: time.Minute})
	for name, c := range map[string]struct {
		alter func(*coordinationv1.Lease)
		want  bool
	}{
		"as sent":         {func(*coordinationv1.Lease) {}, true},
		"longer":          {func(l *coordinationv1.Lease) { *l.Spec.LeaseDurationSeconds++ }, true},
		"no annotations":  {func(l *coordinationv1.Lease) { l.Annotations = nil }, true},
		"shorter":         {func(l *coordinationv1.Lease) { *l.Spec.LeaseDurationSeconds-- }, false},
		"another holder":  {func(l *coordinationv1.Lease) { *l.Spec.HolderIdentity = "b" }, false},
		"an earlier time": {func(l *coordinationv1.Lease) { l.Spec.RenewTime.Time = epoch.Add(-second) }, false},
		"terminating":     {func(l *coordinationv1.Lease) { l.DeletionTimestamp = &metav1.Time{Time: epoch} }, false},
	} {
		reply := once(t, free, w)
		c.alter(reply)
		if w.Stored(record.Parse(reply)) != c.want {
			t.Errorf("%s: Stored = %v, want %v", name, !c.want, c.want)
		}
	}
}
