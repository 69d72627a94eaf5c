package record

import (
	"encoding/json"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

const (
	// Exclusive is the limit of a hold that is not a share.
	Exclusive = 0
	// MaxLimit is the highest limit of a share, and so the number of slots for shares.
	MaxLimit = 64

	// maxMargin is the most notice that a holder gets before its Lease can expire.
	maxMargin = 5 * time.Second

	// termsKey holds the terms of an exclusive hold.
	termsKey = Prefix + "terms"
)

// Meta is the caller's metadata for a Lease. It is added to what is there.
type Meta struct {
	Labels      map[string]string
	Annotations map[string]string
	Owner       *metav1.OwnerReference
}

// A Hold is what a caller asks for.
type Hold struct {
	Kind    Kind
	Holder  string
	TTL     time.Duration
	Limit   int
	Reason  string
	Meta    Meta
	Payload Payload
	// Nonce is unique to the call. It names the group of shares, should this hold start one.
	Nonce string
}

// Margin is how long before its Lease can expire a Lock's holder is told of a loss.
func (h Hold) Margin() time.Duration { return min(h.TTL/3, maxMargin) }

// Validity is how long a Lock's hold counts as good after a successful write was sent. The server cannot
// have stored that write any earlier, so no contender's count of the TTL can have started earlier either.
func (h Hold) Validity() time.Duration { return h.TTL - h.Margin() }

// LockHolder returns the holderIdentity for one acquisition of a Lock. The nonce holds no underscore.
func LockHolder(identity, nonce string) string { return identity + "_" + nonce }

func identityOf(lockHolder string) string {
	if i := strings.LastIndexByte(lockHolder, '_'); i > 0 {
		return lockHolder[:i]
	}
	return lockHolder
}

// A Holding is a hold as it is stored: the exclusive one in the spec, or a share in an annotation.
type Holding struct {
	Kind              Kind
	Holder, Reason    string
	Slot, Limit       int
	Acquired, Renewed time.Time
	TTL               time.Duration // Forever if it never expires
	Payload           Payload

	promised   time.Duration // the TTL that its holder counts on, even if someone has lowered the spec's
	clockAhead time.Duration // how far its writer's own clock was ahead of Renewed
	admission  int32         // the leaseTransitions that admitted a share
	text       string        // a share's annotation
}

// Name returns the holder without the random part that a Lock adds.
func (h Holding) Name() string {
	if h.Kind == Lock {
		return identityOf(h.Holder)
	}
	return h.Holder
}

// Find returns the holding that is h's. A Claim also owns a hold that another implementation wrote under
// its name, and so does a Lock whose marker was removed.
func (r Record) Find(h Hold) (Holding, bool) {
	i := slices.IndexFunc(r.Holdings, func(have Holding) bool {
		return have.Holder == h.Holder && (have.Kind == h.Kind || have.Kind == Foreign && !r.Shared() && !r.IsName())
	})
	if i < 0 {
		return Holding{}, false
	}
	return r.Holdings[i], true
}

// Still returns what has become of a holding that was in seen, if it is the same acquisition.
func (r Record) Still(seen Record, h Holding) (Holding, bool) {
	if h.Limit == Exclusive {
		if r.Free() || r.Shared() || !r.SameAcquisition(seen) {
			return Holding{}, false
		}
		return r.Holdings[0], true
	}
	i := slices.IndexFunc(r.Holdings, func(have Holding) bool {
		return have.Limit != Exclusive && have.Slot == h.Slot && have.Holder == h.Holder &&
			have.admission == h.admission
	})
	if i < 0 || r.UID != seen.UID || r.Holder() != seen.Holder() {
		return Holding{}, false
	}
	return r.Holdings[i], true
}

// Complete reports whether the Lease has h's holding with every field, h's reason and payload, and all of h's metadata.
func (r Record) Complete(h Hold) bool {
	have, ok := r.Find(h)
	return ok && r.Spec.LeaseDurationSeconds != nil && !have.Acquired.IsZero() && !have.Renewed.IsZero() &&
		(h.Reason == "" || h.Reason == have.Reason) && h.Payload.over(have.Payload) == have.Payload &&
		len(r.add(h.Meta)) == 0
}

// terms is what the spec cannot say of an exclusive hold, or cannot keep safe from other writers.
type terms struct {
	// Acquired and Transitions tie the terms to one acquisition, since other writers leave them behind.
	Acquired    int64  `json:"acquired"`
	Transitions int32  `json:"transitions"`
	TTL         int32  `json:"ttl"`
	ClockAhead  int32  `json:"clockAhead,omitempty"`
	Reason      string `json:"reason,omitempty"`
	storedPayload
}

func toJSON[T terms | share | Object | map[string]string](v T) string {
	text, _ := json.Marshal(v) // Numbers, strings and JSON that has been parsed cannot fail to encode.
	return string(text)
}

func (r Record) parseExclusive() Holding {
	h := Holding{Kind: r.Kind(), Holder: r.Holder(), Acquired: r.Acquired(), Renewed: r.Renewed(), TTL: r.specTTL()}
	if r.inheritedDuration() {
		h.TTL = Forever
	}
	var t terms
	if h.Kind != Foreign && json.Unmarshal([]byte(r.Annotations[termsKey]), &t) == nil &&
		t.Acquired == h.Acquired.UnixMicro() && t.Transitions == ptr.Deref(r.Spec.LeaseTransitions, 0) {
		h.Reason, h.promised, h.clockAhead = t.Reason, duration(t.TTL), max(time.Duration(t.ClockAhead), 0)*time.Second
		h.Payload = t.parse()
	}
	return h
}

// inheritedDuration reports a holder who wrote only holderIdentity, and never agreed to the duration that
// an earlier hold of ours left in the spec.
func (r Record) inheritedDuration() bool {
	afterRelease := r.specTime().IsZero() && strings.HasPrefix(r.Annotations[markerKey], freeMarker)
	return afterRelease || r.Kind() == Foreign && r.managers.otherHolds && r.managers.ownRenewTime
}
