package record

import (
	"maps"
	"math"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
}

// Meta is the caller's metadata for a Lease. It is added to what is there.
type Meta struct {
	Labels      map[string]string
	Annotations map[string]string
	Owner       *metav1.OwnerReference
}

// Hold describes the hold that a write asks for.
type Hold struct {
	Kind   Kind
	Holder string
	TTL    time.Duration
	Meta   Meta
}

// marked returns the metadata with the marker for this hold.
func (h Hold) marked() Meta { return h.Meta.annotated(markerKey, string(h.Kind)+":"+h.Holder) }

func (m Meta) annotated(key, value string) Meta {
	m.Annotations = Merge(m.Annotations, map[string]string{key: value})
	return m
}

// Merge returns a new map with the entries of base and over. Where both have a key, over wins.
func Merge(base, over map[string]string) map[string]string {
	all := make(map[string]string, len(base)+len(over))
	maps.Copy(all, base)
	maps.Copy(all, over)
	return all
}

// Take starts a new hold, provided that the Lease is still as in r.
func (r Record) Take(h Hold, now time.Time) *Write { return r.take(h.Holder, h.TTL, h.marked(), now) }

func (r Record) take(holder string, ttl time.Duration, meta Meta, now time.Time) *Write {
	if !r.Exists {
		return r.create(meta, coordinationv1.LeaseSpec{
			HolderIdentity:       &holder,
			LeaseDurationSeconds: ptr.To(seconds(ttl)),
			AcquireTime:          stamp(now),
			RenewTime:            stamp(now),
			LeaseTransitions:     ptr.To[int32](0),
		})
	}
	// The server refuses a negative count, so it stops at the top.
	transitions := min(max(ptr.Deref(r.Spec.LeaseTransitions, 0), 0), math.MaxInt32-1) + 1
	p := append(r.sameVersion(),
		set(pathHolder, holder),
		set(pathDuration, seconds(ttl)),
		set(pathAcquired, stamp(now)),
		set(pathRenewed, stamp(now)),
		set(pathTransitions, transitions),
	)
	return &Write{Patch: append(p, r.add(meta)...), Manager: holdManager}
}

func (r Record) create(meta Meta, spec coordinationv1.LeaseSpec) *Write {
	lease := &coordinationv1.Lease{Spec: spec, ObjectMeta: metav1.ObjectMeta{
		Namespace:   r.Key.Namespace,
		Name:        r.Key.Name,
		Labels:      Merge(ManagedBy(), meta.Labels),
		Annotations: maps.Clone(meta.Annotations),
	}}
	if meta.Owner != nil {
		lease.OwnerReferences = []metav1.OwnerReference{*meta.Owner}
	}
	return &Write{Create: lease, Manager: holdManager}
}

// Renew extends the hold in r to h.TTL from now, and fills in what the record lacks. It tests the previous
// renewTime and always moves it forward, so a late duplicate does nothing.
func (r Record) Renew(h Hold, now time.Time) *Write {
	renewed := later(stamp(now).Time, r.Renewed().Add(time.Microsecond))
	p := append(r.sameVersion(), set(pathRenewed, stamp(renewed)), set(pathDuration, seconds(h.TTL)))
	if r.Acquired().IsZero() {
		p = append(p, set(pathAcquired, stamp(now)))
	}
	return &Write{Patch: append(p, r.add(h.marked())...), Manager: holdManager, Upkeep: true}
}

// Release frees a Lock's hold. The holder is unique to the acquisition, so nothing else is tested, and a
// renewal that lands first does not get in the way.
func (r Record) Release(now time.Time) *Write {
	return r.free(Patch{test(pathHolder, r.Holder())}, now)
}

// free clears the times with the holder, because some implementations judge a Lease by renewTime alone.
func (r Record) free(tests Patch, now time.Time) *Write {
	marker := Meta{}.annotated(markerKey, freeMarker+now.UTC().Format(time.RFC3339))
	changes := Patch{set(pathHolder, null), set(pathAcquired, null), set(pathRenewed, null)}
	return &Write{Patch: slices.Concat(tests, changes, r.add(marker)), Manager: holdManager, Upkeep: true}
}

// add returns the operations that give the Lease what it lacks of meta.
func (r Record) add(meta Meta) Patch {
	p := append(setEntries(pathLabels, r.Labels, meta.Labels),
		setEntries(pathAnnotations, r.Annotations, meta.Annotations)...)
	switch {
	case meta.Owner == nil:
	case len(r.Owners) == 0:
		p = append(p, test(pathOwners, null), set(pathOwners, []metav1.OwnerReference{*meta.Owner}))
	case !slices.ContainsFunc(r.Owners, func(o metav1.OwnerReference) bool { return o.UID == meta.Owner.UID }):
		p = append(p, set(pathOwners+"/-", *meta.Owner))
	}
	return p
}

// stamp cuts t to what a Lease stores, so that a fake keeps the same value as a server.
func stamp(t time.Time) *metav1.MicroTime {
	return &metav1.MicroTime{Time: t.Truncate(time.Microsecond)}
}
