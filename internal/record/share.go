package record

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"k8s.io/utils/ptr"
)

const (
	// A share is an annotation from leaselock/share-00 to -63. It counts only while the spec names a group.
	sharePrefix = Prefix + "share-"

	// GroupName is the name under which a group of shares is seen to hold.
	GroupName = "leaselock-shares"
	// groupPrefix starts the holderIdentity of a group of shares. No Lock's can: its nonce is hexadecimal.
	groupPrefix = GroupName + "_g"

	unreadableHolder = "an unreadable share"
)

var shareKeys = numberedKeys(sharePrefix, MaxLimit)

func numberedKeys(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprintf("%s%02d", prefix, i)
	}
	return keys
}

// ErrNoRoom means that a share or a Claim's payload cannot be stored. Neither is ever stored in part.
var ErrNoRoom = errors.New("the share or the data does not fit in the Lease's annotations: " +
	"use a shorter holder name, reason or data, or remove other annotations")

// share is a share's annotation. Times are Unix microseconds, and durations are seconds.
type share struct {
	Kind       Kind   `json:"kind"`
	Holder     string `json:"holder"`
	Limit      int    `json:"limit"`
	TTL        int32  `json:"ttl"`
	Admission  int32  `json:"admission"`
	Acquired   int64  `json:"acquired"`
	Renewed    int64  `json:"renewed"`
	ClockAhead int32  `json:"clockAhead,omitempty"`
	Reason     string `json:"reason,omitempty"`
	storedPayload
}

// Fits is the rule of admission: holds with these limits may be on one Lease together if there is only one,
// or if they are shares that number no more than their lowest limit.
func Fits(limits []int) bool { return len(limits) <= 1 || len(limits) <= slices.Min(limits) }

// Shared reports whether the spec names a group of shares.
func (r Record) Shared() bool {
	nonce, ok := strings.CutPrefix(r.Holder(), groupPrefix)
	return ok && !strings.Contains(nonce, "_") && r.Kind() == Lock
}

func (r Record) parseShares() []Holding {
	var shares []Holding
	for slot, key := range shareKeys {
		if text, ok := r.Annotations[key]; ok {
			shares = append(shares, r.parseShare(slot, text))
		}
	}
	return shares
}

// parseShare assumes the worst of text that it cannot read: that it admits nobody else, and lasts as long
// as the spec, which covers every share.
func (r Record) parseShare(slot int, text string) Holding {
	var s share
	if json.Unmarshal([]byte(text), &s) != nil || s.Kind != Lock && s.Kind != Claim || s.Holder == "" ||
		s.Limit <= slot || s.Limit > MaxLimit || s.TTL <= 0 || s.Acquired <= 0 || s.Renewed <= 0 || s.ClockAhead < 0 {
		return Holding{Holder: unreadableHolder, Slot: slot, Limit: 1, TTL: r.specTTL(), text: text}
	}
	return Holding{
		Kind: s.Kind, Holder: s.Holder, Reason: s.Reason, Slot: slot, Limit: s.Limit, TTL: duration(s.TTL),
		Acquired: time.UnixMicro(s.Acquired), Renewed: time.UnixMicro(s.Renewed),
		clockAhead: time.Duration(s.ClockAhead) * time.Second, admission: s.Admission, text: text,
		Payload: s.parse(),
	}
}

func newShare(h Hold, admission int32, now Now) share {
	return share{
		Kind: h.Kind, Holder: h.Holder, Limit: h.Limit, TTL: seconds(h.TTL), Admission: admission,
		Acquired: now.Stamp.UnixMicro(), Renewed: now.Stamp.UnixMicro(), ClockAhead: now.clockAhead(), Reason: h.Reason,
		storedPayload: h.Payload.stored(),
	}
}

// longest returns the duration that the spec needs to cover these shares, and a further one of ttl.
func longest(shares []Holding, ttl time.Duration) int32 {
	for _, s := range shares {
		ttl = max(ttl, s.TTL)
	}
	return max(seconds(ttl), 1)
}

func (r Record) otherShares(than Holding) []Holding {
	return slices.DeleteFunc(slices.Clone(r.Holdings), func(s Holding) bool { return s.Slot == than.Slot })
}

// sameGroup fails the patch unless the spec still names r's group, with r's duration.
func (r Record) sameGroup() Patch {
	return append(r.sameObject(), test(pathHolder, r.Holder()), test(pathDuration, r.Spec.LeaseDurationSeconds))
}

// sameMembers also fails it if a share has been admitted since, or has changed its limit or TTL: each of
// those counts leaseTransitions up. Renewals and releases pass.
func (r Record) sameMembers() Patch {
	if ptr.Deref(r.Spec.LeaseTransitions, 0) == math.MaxInt32 {
		return r.sameVersion() // The count can rise no further.
	}
	return append(r.sameGroup(), test(pathTransitions, r.Spec.LeaseTransitions))
}

func sameShare(s Holding) operation { return test(annotationPath(shareKeys[s.Slot]), s.text) }

// storing completes p into a write that puts s in its slot, and moves renewTime so that implementations
// that know nothing of shares see the Lease renewed.
func (r Record) storing(p Patch, slot int, s share, freed int, h Hold, now Now) (*Write, error) {
	key, text := shareKeys[slot], toJSON(s)
	if len(key)+len(text) > r.AnnotationRoom()+freed {
		return nil, ErrNoRoom
	}
	renewed := r.nextRenewTime(now)
	p = append(p, notTerminating(), set(pathRenewed, renewed), set(annotationPath(key), text))
	return &Write{
		Patch: append(p, r.add(h.Meta)...), Manager: holdManager, Dated: true,
		check: func(got Record) bool {
			return got.Shared() && got.Annotations[key] == text && got.covers(r.Holder(), h.TTL, renewed.Time)
		},
	}, nil
}

// admit adds h to the live shares, in the lowest free slot, and removes the dead ones.
func (r Record) admit(h Hold, live, dead []Holding, now Now) (*Write, error) {
	p, freed := r.sameMembers(), 0
	for _, s := range dead {
		p = append(p, sameShare(s), remove(annotationPath(shareKeys[s.Slot])))
		freed += len(shareKeys[s.Slot]) + len(s.text)
	}
	slot := 0
	for slot < len(live) && live[slot].Slot == slot {
		slot++
	}
	p = append(p, set(pathTransitions, r.nextTransitions()), set(pathDuration, longest(live, h.TTL)))
	return r.storing(p, slot, newShare(h, r.nextTransitions(), now), freed, h, now)
}

// startGroup takes the Lease for a new group, with h as its first share.
func (r Record) startGroup(h Hold, now Now) (*Write, error) {
	group, text := groupPrefix+h.Nonce, toJSON(newShare(h, r.nextTransitions(), now))
	own := map[string]string{markerKey: string(Lock) + ":" + group, shareKeys[0]: text}
	if !r.hasRoomFor(own) {
		return nil, ErrNoRoom
	}
	w := r.take(group, h.TTL, h.Meta, own, now)
	covers := w.check
	w.check = func(got Record) bool { return covers(got) && got.Shared() && got.Annotations[shareKeys[0]] == text }
	return w, nil
}

// renewShare tests only the group and the share's own annotation, so renewals do not fail each other.
func (r Record) renewShare(have Holding, h Hold, now Now) (*Write, error) {
	h.Payload = h.Payload.over(have.Payload)
	s := newShare(h, have.admission, now)
	s.Acquired, s.Reason = have.Acquired.UnixMicro(), cmp.Or(h.Reason, have.Reason)
	s.Limit = max(h.Limit, have.Slot+1) // It keeps its slot, which must stay below its limit.
	if step := s.Renewed - have.Renewed.UnixMicro(); step <= 0 && (step > -time.Second.Microseconds() || !now.Checked) {
		s.Renewed = have.Renewed.UnixMicro() + 1 // The text must change. Only a checked clock may correct it backwards.
	}
	p := r.sameGroup()
	if s.Limit != have.Limit || s.TTL != seconds(have.TTL) || r.specTTL() < have.TTL {
		p = append(r.sameMembers(),
			set(pathTransitions, r.nextTransitions()), set(pathDuration, longest(r.otherShares(have), h.TTL)))
	}
	return r.storing(slices.Insert(p, 0, sameShare(have)), have.Slot, s,
		len(shareKeys[have.Slot])+len(have.text), h, now)
}

// endShare removes a share, and leaves the spec as the others need it: free, if there are none.
func (r Record) endShare(have Holding, now Now) *Write {
	p := Patch{sameShare(have), remove(annotationPath(shareKeys[have.Slot]))}
	w := r.fitSpecTo(r.otherShares(have), now)
	if w == nil {
		w = &Write{Patch: append(r.sameObject(), test(pathHolder, r.Holder())), Manager: holdManager, Upkeep: true}
	}
	w.Patch = append(p, w.Patch...)
	w.check = func(got Record) bool {
		_, still := got.Still(r, have)
		return !still
	}
	return w
}

// Settle returns the write that a group's spec still needs after releases that crossed, or nil. Each of
// those may have counted on the other's share to stay.
func (r Record) Settle(now Now) *Write {
	if !r.Shared() {
		return nil
	}
	return r.fitSpecTo(r.Holdings, now)
}

func (r Record) fitSpecTo(shares []Holding, now Now) *Write {
	if len(shares) == 0 {
		return r.free(r.sameMembers(), now)
	}
	if need := longest(shares, 0); need < seconds(r.specTTL()) {
		return &Write{Patch: append(r.sameMembers(), set(pathDuration, need)), Manager: holdManager, Upkeep: true}
	}
	return nil
}
