package record

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
)

// Write is one conditional request. Exactly one of Create, Patch and Delete is set.
type Write struct {
	Create *coordinationv1.Lease
	Patch  Patch
	Delete *metav1.Preconditions

	// Manager is the field manager to write as.
	Manager string
	// Upkeep marks a write that keeps or ends a hold, and so must not wait behind other requests.
	Upkeep bool
	// Dated marks a write that stores the time.
	Dated bool
	// ByWallClock marks a write that ends a hold because the wall clock says that it has expired.
	ByWallClock bool
	// Displaced lists the expired holds that the write ends.
	Displaced []Holding

	check func(Record) bool
}

// Stored reports whether the server's reply shows what w asked for. A mutating webhook can change that.
func (w *Write) Stored(reply Record) bool { return w.check == nil || w.check(reply) }

// covers reports whether the spec keeps contenders out for at least ttl from the write that set renewed.
func (r Record) covers(holder string, ttl time.Duration, renewed time.Time) bool {
	return r.Holder() == holder && r.Renewed().Equal(renewed) && r.specTTL() >= RoundTTL(ttl) && !r.Terminating
}

// Merge returns a new map with the entries of base and over. Where both have a key, over wins.
func Merge(base, over map[string]string) map[string]string {
	all := make(map[string]string, len(base)+len(over))
	maps.Copy(all, base)
	maps.Copy(all, over)
	return all
}

func (m Meta) annotated(annotations map[string]string) Meta {
	m.Annotations = Merge(m.Annotations, annotations)
	return m
}

// Take starts the hold h and ends every hold that has expired. The caller must have checked that
// UntilAdmitted allows it. The write applies only if nothing has changed that this judgement rests on.
func (r Reading) Take(h Hold) (w *Write, err error) {
	var live, dead []Holding
	for _, have := range r.Holdings {
		if r.UntilExpired(have) > 0 {
			live = append(live, have)
		} else {
			dead = append(dead, have)
		}
	}
	switch {
	case h.Limit == Exclusive:
		w, err = r.takeExclusive(h, r.Now)
	case len(live) == 0:
		w, err = r.startGroup(h, r.Now)
	default:
		w, err = r.admit(h, live, dead, r.Now)
	}
	if err != nil {
		return nil, err
	}
	for _, have := range dead {
		if !r.knownEnded(have) {
			w.Displaced = append(w.Displaced, have)
			w.ByWallClock = w.ByWallClock || r.untilOutwaited(have) > 0
		}
	}
	if h.Kind == Claim {
		w = r.Telling(w, r.Abandoned()) // Its holder goes to work, with no release to say so.
	} else if len(w.Displaced) > 0 {
		w = r.Abandoning(w, w.Displaced[0])
	}
	return w, nil
}

func (r Record) takeExclusive(h Hold, now Now) (*Write, error) {
	own := r.describe(h, now.Stamp, r.nextTransitions(), now)
	return carrying(r.take(h.Holder, h.TTL, h.Meta, own, now), h, own)
}

// carrying returns w, which stores the annotations own for an exclusive hold. If h has a payload, those are no
// longer something that the hold can do without.
func carrying(w *Write, h Hold, own map[string]string) (*Write, error) {
	if h.Payload.over(Payload{}) == (Payload{}) {
		return w, nil
	}
	if own[termsKey] == "" {
		return nil, ErrNoRoom
	}
	covers := w.check
	w.check = func(got Record) bool { return covers(got) && got.Annotations[termsKey] == own[termsKey] }
	return w, nil
}

// describe returns the annotations of an exclusive hold. It can do without them where they do not fit.
func (r Record) describe(h Hold, acquired time.Time, transitions int32, now Now) map[string]string {
	own := map[string]string{
		markerKey: string(h.Kind) + ":" + h.Holder,
		termsKey: toJSON(terms{
			Acquired: acquired.UnixMicro(), Transitions: transitions,
			TTL: seconds(h.TTL), ClockAhead: now.clockAhead(), Reason: h.Reason, storedPayload: h.Payload.stored(),
		}),
	}
	for _, key := range []string{termsKey, markerKey} {
		if !r.hasRoomFor(own) {
			delete(own, key)
		}
	}
	return own
}

func (r Record) hasRoomFor(annotations map[string]string) bool {
	room := r.AnnotationRoom()
	for key, value := range annotations {
		if old, ok := r.Annotations[key]; ok {
			room += len(key) + len(old)
		}
		room -= len(key) + len(value)
	}
	return room >= 0
}

// take puts holder in the spec, provided that the Lease is still as in r. own is the library's annotations
// for the new hold, and replaces those of earlier ones.
func (r Record) take(holder string, ttl time.Duration, meta Meta, own map[string]string, now Now) *Write {
	tests := append(r.sameVersion(), notTerminating())
	if r.Shared() {
		for _, s := range r.Holdings {
			tests = append(tests, sameShare(s))
		}
	}
	return r.install(tests, holder, ttl, meta, own, now)
}

func (r Record) install(
	tests Patch, holder string, ttl time.Duration, meta Meta, own map[string]string, now Now,
) *Write {
	at := stamp(now.Stamp)
	w := &Write{Manager: holdManager, Dated: true, check: func(got Record) bool {
		return got.covers(holder, ttl, at.Time)
	}}
	if !r.Exists {
		w.Create = r.newLease(meta.annotated(own), coordinationv1.LeaseSpec{
			HolderIdentity: &holder, LeaseDurationSeconds: ptr.To(seconds(ttl)),
			AcquireTime: at, RenewTime: at, LeaseTransitions: ptr.To[int32](0),
		})
		return w
	}
	w.Patch = slices.Concat(tests, Patch{
		set(pathHolder, holder),
		set(pathDuration, seconds(ttl)),
		set(pathAcquired, at),
		set(pathRenewed, at),
		set(pathTransitions, r.nextTransitions()),
	}, r.add(meta.annotated(own)), r.clearHold(own, meta.Labels))
	return w
}

// clearHold removes what earlier holds left in the metadata, except for the keys that are being replaced.
func (r Record) clearHold(annotations, labels map[string]string) Patch {
	var stale []string
	for key := range r.Annotations {
		if _, replaced := annotations[key]; !replaced &&
			(key == termsKey || key == markerKey || strings.HasPrefix(key, sharePrefix)) {
			stale = append(stale, key)
		}
	}
	slices.Sort(stale) // Real slots come before any other key with their prefix.
	var p Patch
	for _, key := range stale[:min(len(stale), maxCleared)] {
		p = append(p, removeEntry(pathAnnotations, key)...)
	}
	if _, replaced := labels[turnLabel]; !replaced {
		p = append(p, r.clearTurn()...)
	}
	return p
}

func (r Record) nextTransitions() int32 {
	if !r.Exists {
		return 0
	}
	// The server refuses a negative count, so it stops at the top.
	return min(max(ptr.Deref(r.Spec.LeaseTransitions, 0), 0), math.MaxInt32-1) + 1
}

func (r Record) nextRenewTime(now Now) *metav1.MicroTime {
	return stamp(later(stamp(now.Stamp).Time, r.Renewed().Add(time.Microsecond)))
}

func (r Record) newLease(meta Meta, spec coordinationv1.LeaseSpec) *coordinationv1.Lease {
	lease := &coordinationv1.Lease{Spec: spec, ObjectMeta: metav1.ObjectMeta{
		Namespace:   r.Key.Namespace,
		Name:        r.Key.Name,
		Labels:      Merge(ManagedBy(), meta.Labels),
		Annotations: maps.Clone(meta.Annotations),
	}}
	if meta.Owner != nil {
		lease.OwnerReferences = []metav1.OwnerReference{*meta.Owner}
	}
	return lease
}

// Renew extends a holding to h.TTL from now, and fills in what the record lacks. It tests the previous
// renewal, so a late duplicate does nothing.
func (r Record) Renew(have Holding, h Hold, now Now) (w *Write, err error) {
	if have.Limit == Exclusive {
		w, err = r.renewExclusive(have, h, now)
	} else {
		w, err = r.renewShare(have, h, now)
	}
	if err != nil {
		return nil, err
	}
	w.Upkeep = true
	return w, nil
}

func (r Record) renewExclusive(have Holding, h Hold, now Now) (*Write, error) {
	renewed, acquired := r.nextRenewTime(now), have.Acquired
	p := append(r.sameVersion(), notTerminating(), set(pathRenewed, renewed), set(pathDuration, seconds(h.TTL)))
	if acquired.IsZero() {
		acquired = now.Stamp
		p = append(p, set(pathAcquired, stamp(acquired)))
	}
	h.Reason, h.Payload = cmp.Or(h.Reason, have.Reason), h.Payload.over(have.Payload)
	own := r.describe(h, acquired, ptr.Deref(r.Spec.LeaseTransitions, 0), now)
	return carrying(&Write{
		Patch: slices.Concat(p, r.add(h.Meta.annotated(own)), r.clearTurn()), Manager: holdManager, Dated: true,
		check: func(got Record) bool { return got.covers(h.Holder, h.TTL, renewed.Time) },
	}, h, own)
}

// Release ends the caller's own holding.
//
// A Lock's holder is unique to the acquisition, so nothing else is tested, and a renewal that lands first
// does not get in the way. A Claim's holder can come again under the same name, so the whole Version is.
func (r Record) Release(have Holding, kind Kind, now Now) *Write {
	switch {
	case have.Limit != Exclusive:
		return r.endShare(have, now)
	case kind == Lock:
		return r.free(Patch{test(pathHolder, r.Holder())}, now)
	}
	return r.free(r.sameVersion(), now)
}

// ReleaseSpec is Release for an exclusive Lock that leaves the metadata alone. It can fail for one reason
// only: the hold is no longer on the Lease.
func (r Record) ReleaseSpec() *Write {
	return r.freeSpec(Patch{test(pathHolder, r.Holder())})
}

// Evict ends a holding, whoever has it. For an exclusive one it applies however often that was renewed since.
func (r Record) Evict(have Holding, now Now) *Write {
	if have.Limit != Exclusive {
		return r.endShare(have, now)
	}
	if r.IsName() {
		return r.UnlockName()
	}
	if r.canRecur() {
		return r.free(r.sameVersion(), now)
	}
	tests := append(r.sameObject(),
		test(pathHolder, r.Spec.HolderIdentity),
		test(pathAcquired, r.Spec.AcquireTime),
		test(pathTransitions, r.Spec.LeaseTransitions),
	)
	return r.free(tests, now)
}

// freeSpec clears the times with the holder, because some implementations judge a Lease by renewTime
// alone. It clears the duration, because a tool that writes only a holder would inherit it.
func (r Record) freeSpec(tests Patch) *Write {
	return &Write{
		Patch: append(tests, set(pathHolder, null), set(pathDuration, null), set(pathAcquired, null),
			set(pathRenewed, null)),
		Manager: holdManager, Upkeep: true,
		check: func(got Record) bool { return got.Holder() != r.Holder() },
	}
}

func (r Record) free(tests Patch, now Now) *Write {
	own := map[string]string{markerKey: freeMarker + now.Stamp.UTC().Format(time.RFC3339)}
	if !r.hasRoomFor(own) {
		own = nil
	}
	w := r.freeSpec(tests)
	w.Patch = slices.Concat(w.Patch, r.add(Meta{Annotations: own}), r.clearHold(own, nil))
	return w
}

// add returns the operations that give the Lease what it lacks of meta.
func (r Record) add(meta Meta) Patch {
	p := append(setEntries(pathLabels, r.Labels, meta.Labels),
		setEntries(pathAnnotations, r.Annotations, meta.Annotations)...)
	if meta.Owner != nil {
		p = append(p, r.addOwner(*meta.Owner)...)
	}
	return p
}

// addOwner replaces a reference to an earlier object of the same kind and name, since a Lease may have only
// one controller.
func (r Record) addOwner(owner metav1.OwnerReference) Patch {
	if len(r.Owners) == 0 {
		return Patch{test(pathOwners, null), set(pathOwners, []metav1.OwnerReference{owner})}
	}
	if slices.ContainsFunc(r.Owners, func(o metav1.OwnerReference) bool { return o.UID == owner.UID }) {
		return nil
	}
	kind := func(o metav1.OwnerReference) schema.GroupKind {
		return schema.FromAPIVersionAndKind(o.APIVersion, o.Kind).GroupKind()
	}
	i := slices.IndexFunc(r.Owners, func(o metav1.OwnerReference) bool {
		return o.Name == owner.Name && kind(o) == kind(owner)
	})
	if i < 0 {
		return Patch{set(pathOwners+"/-", owner)}
	}
	path := pathOwners + "/" + strconv.Itoa(i)
	return Patch{test(path+"/uid", r.Owners[i].UID), remove(path), set(path, owner)}
}

// stamp cuts t to what a Lease stores, so that a fake keeps the same value as a server.
func stamp(t time.Time) *metav1.MicroTime {
	return &metav1.MicroTime{Time: t.Truncate(time.Microsecond)}
}
