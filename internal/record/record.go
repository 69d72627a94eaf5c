// Package record says what a stored Lease means, and builds the conditional write for each step of the
// protocol. It does no I/O and reads no clock: time and chance come in as arguments.
//
// Keys, their values and the field managers are stored format: see docs/format.md.
package record

import (
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

const (
	// Prefix starts every annotation and label key that the library writes for itself.
	Prefix = "leaselock/"

	// markerKey holds "<kind>:<holderIdentity>" during a hold and "free:<time>" after it.
	markerKey  = Prefix + "hold"
	freeMarker = "free:"

	holdManager = "leaselock"

	managedByKey, managedByValue = "app.kubernetes.io/managed-by", "leaselock"
)

// ManagedBy returns the label of the Leases that the library creates.
func ManagedBy() map[string]string { return map[string]string{managedByKey: managedByValue} }

// Kind is the sort of ownership that a hold has.
type Kind string

// The kinds of hold.
const (
	Foreign Kind = "" // not held, or held by another implementation
	Lock    Kind = "lock"
	Claim   Kind = "claim"
)

// Record is one state of a Lease, or its absence. Its maps, slices and pointers are shared: never change them.
type Record struct {
	Key             types.NamespacedName
	Exists          bool
	UID             types.UID // empty on fake clients
	ResourceVersion string    // empty on client-go's fakes
	Spec            coordinationv1.LeaseSpec
	Labels          map[string]string
	Annotations     map[string]string
	Owners          []metav1.OwnerReference

	// Terminating means that the Lease has been deleted, and stays only until its Finalizers are removed.
	Terminating bool
	Finalizers  []string

	// Holdings is who is on the Lease, dead or alive: nobody, one exclusive holder, or shares in slot order.
	Holdings []Holding

	managers managers
}

// Absent is the Record of a Lease that does not exist.
func Absent(key types.NamespacedName) Record { return Record{Key: key} }

// Parse reads a Lease. It accepts any combination of missing or extreme fields.
func Parse(lease *coordinationv1.Lease) Record {
	r := Record{
		Key:             types.NamespacedName{Namespace: lease.Namespace, Name: lease.Name},
		Exists:          true,
		UID:             lease.UID,
		ResourceVersion: lease.ResourceVersion,
		Spec:            lease.Spec,
		Labels:          lease.Labels,
		Annotations:     lease.Annotations,
		Owners:          lease.OwnerReferences,
		Terminating:     lease.DeletionTimestamp != nil,
		Finalizers:      lease.Finalizers,
		managers:        parseManagers(lease.ManagedFields),
	}
	switch {
	case r.Shared():
		r.Holdings = r.parseShares()
	case !r.Free():
		r.Holdings = []Holding{r.parseExclusive()}
	}
	return r
}

// Holder returns holderIdentity, which is empty when the Lease is free.
func (r Record) Holder() string { return ptr.Deref(r.Spec.HolderIdentity, "") }

// Free reports whether the Lease is absent or has no holder.
func (r Record) Free() bool { return r.Holder() == "" }

// Kind reads the marker. Other implementations replace the spec and keep our annotations, so a marker
// counts only while it names the current holder. A group of shares is marked as a Lock.
func (r Record) Kind() Kind {
	kind, holder, _ := strings.Cut(r.Annotations[markerKey], ":")
	if k := Kind(kind); (k == Lock || k == Claim) && holder == r.Holder() && holder != "" {
		return k
	}
	return Foreign
}

// Acquired returns acquireTime, or the zero time.
func (r Record) Acquired() time.Time { return timeOf(r.Spec.AcquireTime) }

// Renewed returns renewTime, or the zero time.
func (r Record) Renewed() time.Time { return timeOf(r.Spec.RenewTime) }

// Fake reports whether the Lease came from a fake client. Every real server sets a UID.
func (r Record) Fake() bool { return r.Exists && r.UID == "" }

// Size returns roughly how many bytes of text the Record keeps alive.
func (r Record) Size() int {
	meta := metav1.ObjectMeta{
		Labels: r.Labels, Annotations: r.Annotations, OwnerReferences: r.Owners, Finalizers: r.Finalizers,
	}
	size := meta.Size() + r.Spec.Size()
	for _, other := range r.managers.others {
		size += len(other.fields)
	}
	return size
}

// AnnotationRoom returns how many more bytes of annotations the server would accept.
func (r Record) AnnotationRoom() int {
	room := apivalidation.TotalAnnotationSizeLimitB
	for key, value := range r.Annotations {
		room -= len(key) + len(value)
	}
	return room
}

// Token returns the fencing token of a hold, given the first Record in which its holder saw it.
func (r Record) Token() int64 {
	if revision, ok := r.Revision(); ok {
		return revision
	}
	return int64(ptr.Deref(r.Spec.LeaseTransitions, 0)) + 1
}

// Follows reports whether r was stored after other, and whether that can be told at all.
func (r Record) Follows(other Record) (follows, known bool) {
	mine, ok := r.Revision()
	theirs, otherOK := other.Revision()
	return mine > theirs, ok && otherOK && r.UID != ""
}

// Revision returns the resourceVersion as a number, if it is one.
func (r Record) Revision() (int64, bool) {
	revision, err := strconv.ParseInt(r.ResourceVersion, 10, 64)
	return revision, err == nil
}

// Version identifies one state of the spec. Every acquisition and renewal changes it, as does the release
// that frees the Lease. Queue entries and other metadata do not.
type Version struct {
	exists, terminating   bool
	uid                   types.UID
	holder, revision      string
	acquired, renewed     int64
	duration, transitions int32
}

// Version returns the state that a conditional write built from r is conditional on.
func (r Record) Version() Version {
	v := Version{
		exists:      r.Exists,
		terminating: r.Terminating,
		uid:         r.UID,
		holder:      r.Holder(),
		acquired:    r.Acquired().UnixMicro(),
		renewed:     r.Renewed().UnixMicro(),
		duration:    ptr.Deref(r.Spec.LeaseDurationSeconds, -1),
		transitions: ptr.Deref(r.Spec.LeaseTransitions, -1),
	}
	if r.canRecur() {
		v.revision = r.ResourceVersion
	}
	return v
}

// canRecur reports a hold whose spec can come back unchanged after a release and a new acquisition, so that
// only resourceVersion tells the two apart. That is a hold without renewTime, or a registered name, which
// Korifi locks and unlocks without touching the times.
func (r Record) canRecur() bool { return !r.Free() && (r.Renewed().IsZero() || r.IsName()) }

// SameAcquisition reports whether r shows the acquisition that seen does, however often renewed since.
func (r Record) SameAcquisition(seen Record) bool {
	return r.UID == seen.UID && r.Holder() == seen.Holder() &&
		ptr.Equal(r.Spec.LeaseTransitions, seen.Spec.LeaseTransitions) &&
		(seen.Acquired().IsZero() || r.Acquired().Equal(seen.Acquired())) && // A renewal fills in a missing one.
		// It has no time of its own.
		(!r.Renewed().IsZero() || r.managers.specWritten.Equal(seen.managers.specWritten)) &&
		(!r.IsName() || r.managers.otherHolds == seen.managers.otherHolds) // Korifi has not locked it anew.
}

func timeOf(t *metav1.MicroTime) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.Time
}

func later(a, b time.Time) time.Time {
	if a.IsZero() || b.After(a) {
		return b
	}
	return a
}
