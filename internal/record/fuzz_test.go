package record_test

import (
	"encoding/json"
	"maps"
	"math"
	"strconv"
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

// read returns the Reading of a Lease that has stood for unchanged, at the epoch.
func read(lease *coordinationv1.Lease, unchanged time.Duration) record.Reading {
	r := record.Parse(lease)
	return record.Reading{Record: r, Seen: record.Sight(r, epoch.Add(-unchanged)), Now: record.LocalNow(epoch)}
}

func at(t time.Time) record.Now { return record.LocalNow(t) }

func take(t *testing.T, r record.Reading, h record.Hold) *record.Write {
	t.Helper()
	w, err := r.Take(h)
	if err != nil {
		t.Fatal(err)
	}
	return w
}

// once checks that w applies, and that a duplicate of it does not.
func once(t *testing.T, lease *coordinationv1.Lease, w *record.Write) *coordinationv1.Lease {
	t.Helper()
	patched, err := apply(t, lease, w)
	if err != nil {
		t.Fatalf("%v\non %v", err, lease)
	}
	if !w.Stored(record.Parse(patched)) {
		t.Fatalf("the write does not recognise its own result %v", patched)
	}
	if _, err := apply(t, patched, w); err == nil {
		t.Fatalf("a duplicate applies to %v", patched)
	}
	return patched
}

// Whatever is stored, each step applies exactly once and leaves what it should. Any text stays text.
func FuzzStoredLease(f *testing.F) {
	f.Add(`{}`, "a")
	f.Add(
		`{"metadata":{"uid":"1","resourceVersion":"x","labels":{"a":"b"}},"spec":{"holderIdentity":"h",`+
			`"leaseTransitions":2147483647}}`, `"}]`)
	f.Add(`{"metadata":{"annotations":{"leaselock/hold":"lock:","leaselock/queue-~/":""},`+
		`"managedFields":[{},{"fieldsV1":{"f:spec":{}},"time":"0001-01-01T00:00:01Z"}]},`+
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
		before := read(lease, 0)
		hold := record.Hold{Kind: record.Claim, Holder: text, TTL: time.Minute, Meta: record.Meta{
			Annotations: map[string]string{"a/note": text},
		}}
		if before.Holder() == text && before.Renewed().Equal(epoch) || before.Terminating || before.IsName() ||
			before.AnnotationRoom() < 64<<10 {
			return
		}
		_, turn := before.Labels["leaselock/turn"]

		lease = once(t, lease, take(t, before, hold))
		held := record.Parse(lease)
		own, ok := held.Find(hold)
		if !ok || own.Kind != record.Claim || own.TTL != time.Minute || lease.Annotations["a/note"] != text ||
			len(lease.Labels) != len(before.Labels) && !turn || *lease.Spec.LeaseTransitions < 1 {
			t.Fatalf("after Take: %v", lease)
		}
		renewal, err := held.Renew(own, hold, at(epoch.Add(-time.Hour)))
		if err != nil {
			t.Fatal(err)
		}
		lease = once(t, lease, renewal)
		if renewed := record.Parse(lease); !renewed.Renewed().After(held.Renewed()) || !renewed.SameAcquisition(held) {
			t.Fatalf("after Renew: %v", lease)
		}
		if free := record.Parse(once(t, lease, held.Evict(own, at(epoch)))); !free.Free() || !free.Renewed().IsZero() ||
			free.Kind() != record.Foreign {
			t.Fatalf("after Evict: %+v", free)
		}
	})
}

// A holder's reckoning never outlasts a contender's, and a contender never waits longer than the TTL.
func FuzzExpiry(f *testing.F) {
	f.Add(int32(15), int64(0), int64(0), int64(0), int64(30*time.Second))
	f.Add(int32(math.MaxInt32-1), int64(math.MinInt64), int64(math.MaxInt64), int64(math.MaxInt64),
		int64(math.MaxInt64))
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
		renewed := epoch.Add(-time.Duration(renewedAgo))
		r := read(&coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{
				ManagedFields: []metav1.ManagedFieldsEntry{{Time: &metav1.Time{Time: written}, FieldsV1: fields}},
			},
			Spec: coordinationv1.LeaseSpec{
				HolderIdentity: ptr.To("h"), LeaseDurationSeconds: &seconds, RenewTime: &metav1.MicroTime{
					Time: renewed,
				},
			},
		}, unchanged)
		r.Skew = skew
		h := r.Holdings[0]
		old := func(t time.Time) bool { return !epoch.Before(t.Add(time.Second).Add(skew).Add(h.TTL)) }
		left, want := r.UntilExpired(h), unchanged >= h.TTL || old(written) && old(renewed)
		if (left <= 0) != want || left > h.TTL || r.UntilLapsed(h) > left {
			t.Fatalf("UntilExpired = %v, want expired to be %v; UntilLapsed = %v", left, want, r.UntilLapsed(h))
		}
	})
}

// Whatever stands in the queue, a newcomer can join behind it, leave, or take the Lease and clear it.
func FuzzQueueEntry(f *testing.F) {
	f.Add("00", "1 a_1", "b")
	f.Add("31", "4611686018427387904 z", `"~/ `)
	f.Add("32", "-0 ", "a_1 1 1 1")
	f.Add("07", "5 a b_c 1767225600000000 15 64", "a")
	f.Fuzz(func(t *testing.T, slot, value, identity string) {
		key, holder := "leaselock/queue-"+slot, record.LockHolder(identity, "0123456789abcdef")
		if identity == "" || !utf8.ValidString(value+" "+holder) || len(validation.IsQualifiedName(key)) > 0 ||
			len(value+holder) > 1<<10 {
			return
		}
		lease := &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{key: value, "theirs": value}},
		}
		q := record.Parse(lease).Queue()
		if _, has := q.Find(holder); has {
			return
		}
		me := record.Entry{
			Ticket: q.NextTicket(epoch), Holder: holder, Written: epoch, TTL: time.Minute, Slot: q.FreeSlot(-1, 0),
		}
		lease = once(t, lease, q.Join(me))
		joined := record.Parse(lease).Queue()
		if own, _ := joined.Find(holder); own.String() != me.String() || own.Name() != identity ||
			joined.Room() != q.Room()-1 ||
			me.Ticket < 1<<62 && len(joined.Ahead(me)) != len(q.Entries) {
			t.Fatalf("after Join: %v", lease.Annotations)
		}
		if left := record.Parse(once(t, lease, joined.Leave(holder))).Queue(); left.Room() != q.Room() {
			t.Fatalf("after Leave: %v", left.Entries)
		}
		w := take(t, read(lease, 0), record.Hold{Kind: record.Lock, Holder: holder, TTL: time.Second})
		lease = once(t, lease, joined.Clearing(w, holder, joined.Entries))
		for key := range lease.Annotations {
			if strings.HasPrefix(key, "leaselock/queue-") || lease.Annotations["theirs"] != value {
				t.Fatalf("after Take: %v", lease.Annotations)
			}
		}
	})
}

// Whatever a share's annotation says, it is never taken for dead before its time, a newcomer gets another slot
// or stays out, and once it has expired it is cleared. Any holder and reason are stored whole.
func FuzzShare(f *testing.F) {
	f.Add(uint8(0),
		`{"kind":"lock","holder":"a_1","limit":2,"ttl":15,"acquired":1767225600000000,"renewed":1767225600000000}`, "b")
	f.Add(uint8(63),
		`{"kind":"claim","holder":"a","limit":64,"ttl":2147483647,"acquired":1,"renewed":9223372036854775807}`, `"}\`)
	f.Add(uint8(5), `{"kind":"lock","holder":"a","limit":2}`, "\x00<>")
	f.Add(uint8(1), `null`, "~/")
	f.Fuzz(func(t *testing.T, slot uint8, text, holder string) {
		slot %= record.MaxLimit
		if holder == "" || !utf8.ValidString(text+" "+holder) || len(text+holder) > 1<<12 {
			return
		}
		lease := group(map[int]string{int(slot): text})
		r, hold := read(lease, 0), record.Hold{
			Kind: record.Claim, Holder: holder, Reason: holder, TTL: time.Second, Limit: record.MaxLimit, Nonce: "1",
		}
		r.Skew = record.Forever / 2
		old := r.Holdings[0]
		if len(r.Holdings) != 1 || old.Slot != int(slot) ||
			old.Kind == record.Foreign && r.UntilAdmitted(record.MaxLimit) != 30*time.Second {
			t.Fatalf("the holdings are %+v", r.Holdings)
		}
		if old.Holder == holder || old.TTL == record.Forever && r.UntilAdmitted(record.MaxLimit) > 0 {
			return
		}
		want := 2
		if wait := r.UntilAdmitted(record.MaxLimit); wait > 0 || r.UntilExpired(old) <= 0 {
			r.Seen, want = record.Sight(r.Record, epoch.Add(-old.TTL)), 1
		}
		after := record.Parse(once(t, lease, take(t, r, hold)))
		if own, ok := after.Find(hold); !ok || own.Reason != holder || len(after.Holdings) != want {
			t.Fatalf("after Take: %v", after.Annotations)
		}
	})
}

// Whatever stands for a Claim's data and object, the Claim is held, and a renewal keeps both or replaces them.
func FuzzPayload(f *testing.F) {
	f.Add(`{"k":"v"}`, `{"apiVersion":"v1","kind":"Node","name":"n","uid":"1"}`, "v")
	f.Add(`5`, `[]`, "<\u2028")
	f.Add(`{"k":null,"k":{}}`, `{"uid":1}`, "")
	f.Add(`}`, `null`, `"`)
	f.Fuzz(func(t *testing.T, data, object, value string) {
		if !json.Valid([]byte(data)) || !json.Valid([]byte(object)) {
			data, object = strconv.Quote("")+"x"+data, "null" // The whole annotation is then unreadable.
		}
		if !utf8.ValidString(data+" "+object+" "+value) || len(data+object+value) > 1<<12 {
			return
		}
		payload := `"data":` + data + `,"object":` + object
		for limit, lease := range map[int]*coordinationv1.Lease{
			record.Exclusive: withTerms(held("a", 30, 0, nil), `"ttl":30,`+payload),
			1:                group(map[int]string{0: strings.TrimSuffix(share(1, 30), "}") + "," + payload + "}"}),
		} {
			r := read(lease, 0)
			if wait := r.UntilAdmitted(limit); wait < 30*time.Second {
				t.Fatalf("others must wait only %v", wait)
			}
			hold := record.Hold{Kind: record.Claim, Holder: "a", TTL: time.Minute, Limit: limit}
			own, readable := r.Find(hold)
			if !readable {
				continue
			}
			renewed := func() map[string]string {
				w, err := r.Renew(own, hold, r.Now)
				if err != nil {
					t.Fatal(err)
				}
				return record.Parse(once(t, lease, w)).Holdings[0].Payload.Data()
			}
			if got := renewed(); !maps.Equal(got, own.Payload.Data()) {
				t.Fatalf("a renewal changed the data from %q to %q", own.Payload.Data(), got)
			}
			hold.Payload, _ = hold.Payload.WithData(map[string]string{value: value})
			if got := renewed(); len(got) != 1 || got[value] != value {
				t.Fatalf("stored %q for %q", got, value)
			}
		}
	})
}
