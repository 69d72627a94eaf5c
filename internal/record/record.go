// Package record says what a stored Lease means and builds the conditional write for each step of the
// protocol. It does no I/O and reads no clock.
//
// Annotation keys, their values and the field managers are stored format: see docs/format.md.
package record

import (
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

const (
	// Prefix starts every annotation key that the library writes for itself.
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

// Record is one reading of a Lease, or of its absence. Its maps and pointers are shared: never change them.
type Record struct {
	Key             types.NamespacedName
	Exists          bool
	UID             types.UID // empty on fake clients
	ResourceVersion string    // empty on client-go's fakes
	Spec            coordinationv1.LeaseSpec
	Labels          map[string]string
	Annotations     map[string]string
	Owners          []metav1.OwnerReference

	managers managers
}

// Absent is the Record of a Lease that does not exist.
func Absent(key types.NamespacedName) Record { return Record{Key: key} }

// Parse reads a Lease. It accepts any combination of missing or extreme fields.
func Parse(lease *coordinationv1.Lease) Record {
	return Record{
		Key:             types.NamespacedName{Namespace: lease.Namespace, Name: lease.Name},
		Exists:          true,
		UID:             lease.UID,
		ResourceVersion: lease.ResourceVersion,
		Spec:            lease.Spec,
		Labels:          lease.Labels,
		Annotations:     lease.Annotations,
		Owners:          lease.OwnerReferences,
		managers:        parseManagers(lease.ManagedFields),
	}
}

// Holder returns holderIdentity, which is empty when the Lease is free.
func (r Record) Holder() string { return ptr.Deref(r.Spec.HolderIdentity, "") }

// Free reports whether the Lease is absent or has no holder.
func (r Record) Free() bool { return r.Holder() == "" }

// Kind reads the marker. Other implementations replace the spec and keep our annotations, so a marker
// counts only while it names the current holder.
func (r Record) Kind() Kind {
	kind, holder, _ := strings.Cut(r.Annotations[markerKey], ":")
	if k := Kind(kind); (k == Lock || k == Claim) && holder == r.Holder() && holder != "" {
		return k
	}
	return Foreign
}

// HolderName returns the holder without the random part that a Lock adds.
func (r Record) HolderName() string {
	if r.Kind() == Lock {
		return identityOf(r.Holder())
	}
	return r.Holder()
}

// LockHolder returns the holderIdentity for one acquisition of a Lock. The nonce holds no underscore.
func LockHolder(identity, nonce string) string { return identity + "_" + nonce }

func identityOf(lockHolder string) string {
	if i := strings.LastIndexByte(lockHolder, '_'); i > 0 {
		return lockHolder[:i]
	}
	return lockHolder
}

// Acquired returns acquireTime, or the zero time.
func (r Record) Acquired() time.Time { return timeOf(r.Spec.AcquireTime) }

// Renewed returns renewTime, or the zero time.
func (r Record) Renewed() time.Time { return timeOf(r.Spec.RenewTime) }

// Fake reports whether the Lease came from a fake client. Every real server sets a UID.
func (r Record) Fake() bool { return r.Exists && r.UID == "" }

// Size returns roughly how many bytes of text the Record keeps alive.
func (r Record) Size() int {
	meta := metav1.ObjectMeta{Labels: r.Labels, Annotations: r.Annotations, OwnerReferences: r.Owners}
	size := meta.Size() + r.Spec.Size()
	for _, other := range r.managers.others {
		size += len(other.fields)
	}
	return size
}

// Token returns the fencing token of a hold, given the reply to the write that granted it.
func (r Record) Token() int64 {
	if revision, ok := r.revision(); ok {
		return revision
	}
	return int64(ptr.Deref(r.Spec.LeaseTransitions, 0)) + 1
}

// Follows reports whether r was stored after other, and whether that can be told at all.
func (r Record) Follows(other Record) (follows, known bool) {
	mine, ok := r.revision()
	theirs, otherOK := other.revision()
	return mine > theirs, ok && otherOK && r.UID != ""
}

func (r Record) revision() (int64, bool) {
	revision, err := strconv.ParseInt(r.ResourceVersion, 10, 64)
	return revision, err == nil
}

// Version identifies one state of a hold. Every acquisition, renewal and release changes it; queue
// entries and other metadata do not.
type Version struct {
	exists                bool
	uid                   types.UID
	holder, revision      string
	acquired, renewed     int64
	duration, transitions int32
}

// Version returns the state that a conditional write built from r is conditional on.
func (r Record) Version() Version {
	v := Version{
		exists:      r.Exists,
		uid:         r.UID,
		holder:      r.Holder(),
		acquired:    r.Acquired().UnixMicro(),
		renewed:     r.Renewed().UnixMicro(),
		duration:    ptr.Deref(r.Spec.LeaseDurationSeconds, -1),
		transitions: ptr.Deref(r.Spec.LeaseTransitions, -1),
	}
	if r.timeless() {
		v.revision = r.ResourceVersion
	}
	return v
}

// timeless reports a hold without renewTime. Its spec can come back unchanged after a release and a new
// acquisition, so only resourceVersion tells two such holds apart.
func (r Record) timeless() bool { return !r.Free() && r.Renewed().IsZero() }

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
