package record_test

import (
	"encoding/json"
	"math"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock/internal/record"
)

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// apply patches a Lease as the server does.
func apply(t *testing.T, lease *coordinationv1.Lease, w *record.Write) (*coordinationv1.Lease, error) {
	t.Helper()
	doc, docErr := json.Marshal(lease)
	body, bodyErr := json.Marshal(w.Patch)
	patch, err := jsonpatch.DecodePatch(body)
	if docErr != nil || bodyErr != nil || err != nil {
		t.Fatal(docErr, bodyErr, err)
	}
	if doc, err = patch.Apply(doc); err != nil {
		return nil, err
	}
	patched := &coordinationv1.Lease{}
	return patched, json.Unmarshal(doc, patched)
}

// once checks that w applies, and that a duplicate of it does not.
func once(t *testing.T, lease *coordinationv1.Lease, w *record.Write) *coordinationv1.Lease {
	t.Helper()
	patched, err := apply(t, lease, w)
	if err != nil {
		t.Fatalf("%v\non %v", err, lease)
	}
	if _, err := apply(t, patched, w); err == nil {
		t.Fatalf("a duplicate applies to %v", patched)
	}
	return patched
}

// Whatever is stored, each step applies exactly once and leaves what it should. Any text stays text.
func FuzzStoredLease(f *testing.F) {
	f.Add(`{}`, "a")
	f.Add(`{"metadata":{"uid":"1","resourceVersion":"x","labels":{"a":"b"}},"spec":{"holderIdentity":"h","leaseTransitions":2147483647}}`, `"}]`)
	f.Add(`{"metadata":{"annotations":{"leaselock/hold":"lock:","leaselock/queue-~/":""},"managedFields":[{},{"fieldsV1":{"f:spec":{}},"time":"0001-01-01T00:00:01Z"}]},`+
		`"spec":{"holderIdentity":"","leaseDurationSeconds":-1,"renewTime":"9999-12-31T23:59:59.999999Z"}}`, "~1\\")
	f.Fuzz(func(t *testing.T, stored, text string) {
		lease := &coordinationv1.Lease{}
		// The round trip drops what a server would not store.
		if json.Unmarshal([]byte(stored), lease) != nil || text == "" || !utf8.ValidString(text) {
			return
		}
		if canon, err := json.Marshal(lease); err != nil || json.Unmarshal(canon, &coordinationv1.Lease{}) != nil {
			return
		}
		before := record.Parse(lease)
		hold := record.Hold{Kind: record.Claim, Holder: text, TTL: time.Minute, Meta: record.Meta{Annotations: map[string]string{"a/note": text}}}
		if before.Holder() == text && before.Renewed().Equal(epoch) {
			return
		}

		lease = once(t, lease, before.Queue().Take(hold, 0, epoch))
		held := record.Parse(lease)
		if !held.ClaimedBy(text) || held.Kind() != record.Claim || held.TTL() != time.Minute || lease.Annotations["a/note"] != text ||
			len(lease.Labels) != len(before.Labels) || *lease.Spec.LeaseTransitions < 1 {
			t.Fatalf("after Take: %v", lease)
		}
		lease = once(t, lease, held.Renew(hold, epoch.Add(-time.Hour)))
		if renewed := record.Parse(lease); !renewed.Renewed().After(held.Renewed()) || !renewed.SameAcquisition(held) {
			t.Fatalf("after Renew: %v", lease)
		}
		if free := record.Parse(once(t, lease, held.Evict(epoch))); !free.Free() || !free.Renewed().IsZero() || free.Kind() != record.Foreign {
			t.Fatalf("after Evict: %+v", free)
		}
	})
}

// A holder's reckoning never outlasts a contender's, and a contender never waits longer than the TTL.
func FuzzExpiry(f *testing.F) {
	f.Add(int32(15), int64(0), int64(0), int64(0), int64(30*time.Second))
	f.Add(int32(math.MaxInt32-1), int64(math.MinInt64), int64(math.MaxInt64), int64(math.MaxInt64), int64(math.MaxInt64))
	f.Add(int32(math.MinInt32), int64(math.MaxInt64), int64(math.MinInt64), int64(1), int64(0))
	f.Fuzz(func(t *testing.T, seconds int32, renewedAgo, writtenAgo, unchangedFor, allowance int64) {
		unchanged, skew := time.Duration(unchangedFor), time.Duration(allowance)
		if unchanged < 0 || skew < 0 || seconds == math.MaxInt32 {
			return
		}
		written, fields := epoch.Add(-time.Duration(writtenAgo)), &metav1.FieldsV1{}
		if err := fields.UnmarshalJSON([]byte(`{"f:spec":{}}`)); err != nil {
			t.Fatal(err)
		}
		r := record.Parse(&coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{ManagedFields: []metav1.ManagedFieldsEntry{{Time: &metav1.Time{Time: written}, FieldsV1: fields}}},
			Spec: coordinationv1.LeaseSpec{
				HolderIdentity: ptr.To("h"), LeaseDurationSeconds: &seconds, RenewTime: &metav1.MicroTime{Time: epoch.Add(-time.Duration(renewedAgo))},
			},
		})
		now := record.LocalNow(epoch)
		left := r.UntilExpired(unchanged, now, skew)
		want := unchanged >= r.TTL() || !epoch.Before(written.Add(time.Second).Add(skew).Add(r.TTL()))
		if (left <= 0) != want || left > r.TTL() || r.UntilLapsed(unchanged, now, skew) > left {
			t.Fatalf("UntilExpired = %v, want expired to be %v; UntilLapsed = %v", left, want, r.UntilLapsed(unchanged, now, skew))
		}
	})
}

// Whatever stands in the queue, a newcomer can join behind it, leave, or take the Lease and clear it.
func FuzzQueueEntry(f *testing.F) {
	f.Add("00", "1 a_1", "b_2")
	f.Add("31", "4611686018427387904 z", `"~/ `)
	f.Add("32", "-0 ", "a")
	f.Fuzz(func(t *testing.T, slot, value, holder string) {
		key := "leaselock/queue-" + slot
		if holder == "" || !utf8.ValidString(value+" "+holder) || len(validation.IsQualifiedName(key)) > 0 {
			return
		}
		lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{key: value, "theirs": value}}}
		q := record.Parse(lease).Queue()
		if q.Has(holder) {
			return
		}
		me := record.Waiter{Ticket: q.NextTicket(epoch), Holder: holder}
		lease = once(t, lease, q.Join(me, 0))
		joined := record.Parse(lease).Queue()
		if !joined.Has(holder) || joined.Room() != q.Room()-1 || me.Ticket < 1<<62 && joined.Ahead(me) != len(q.Waiters) {
			t.Fatalf("after Join: %v", lease.Annotations)
		}
		if left := record.Parse(once(t, lease, joined.Leave(holder))).Queue(); left.Has(holder) || left.Room() != q.Room() {
			t.Fatalf("after Leave: %v", left.Waiters)
		}
		lease = once(t, lease, joined.Take(record.Hold{Kind: record.Lock, Holder: holder, TTL: time.Second}, len(joined.Waiters), epoch))
		for key := range lease.Annotations {
			if strings.HasPrefix(key, "leaselock/queue-") || lease.Annotations["theirs"] != value {
				t.Fatalf("after Take: %v", lease.Annotations)
			}
		}
	})
}
