package record

import (
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	deleterIdentity = "leaselock-delete"
	deleterTTL      = 15 * time.Second
)

// Abandoned reports whether the library created the Lease, and it has been free for idle, or has a Lock or
// Claim on it that expired that long ago. A registered name is neither.
func (r Record) Abandoned(idle time.Duration, now Now, skew time.Duration) bool {
	if r.Labels[managedByKey] != managedByValue {
		return false
	}
	if !r.Free() {
		now.Earliest = now.Earliest.Add(-idle)
		return r.Kind() != Foreign && r.UntilExpired(0, now, skew) <= 0
	}
	last := r.managers.written
	if freed, ok := strings.CutPrefix(r.Annotations[markerKey], freeMarker); ok && last.IsZero() {
		last, _ = time.Parse(time.RFC3339, freed) // An unreadable time is no time.
	}
	return !last.IsZero() && now.Earliest.Sub(last) >= idle
}

// Delete removes the Lease, provided that nothing at all has been written to it since r.
func (r Record) Delete() *Write {
	var pre metav1.Preconditions
	if r.UID != "" {
		pre.UID = &r.UID
	}
	if r.ResourceVersion != "" {
		pre.ResourceVersion = &r.ResourceVersion
	}
	return &Write{Delete: &pre}
}

// Doom takes the Lease in order to delete it. Fake clients need this: client-go's ignore a delete's
// preconditions and controller-runtime's reuses resourceVersions, so there only a holder can delete safely.
func (r Record) Doom(nonce string, now time.Time) *Write {
	return r.Take(Hold{Kind: Lock, Holder: LockHolder(deleterIdentity, nonce), TTL: deleterTTL}, now)
}

// DoomedBy returns the nonce of the Doom that holds the Lease, if one does.
func (r Record) DoomedBy() (nonce string, doomed bool) {
	if r.Kind() != Lock {
		return "", false
	}
	return strings.CutPrefix(r.Holder(), LockHolder(deleterIdentity, ""))
}

// Spare undoes a Doom whose delete failed, and gives the Lease back the hold that it had in before.
func (r Record) Spare(before Record) *Write {
	return &Write{Manager: holdManager, Upkeep: true, Patch: Patch{
		test(pathHolder, r.Holder()),
		set(pathHolder, before.Spec.HolderIdentity),
		set(pathDuration, before.Spec.LeaseDurationSeconds),
		set(pathAcquired, before.Spec.AcquireTime),
		set(pathRenewed, before.Spec.RenewTime),
		set(entryPath(pathAnnotations, markerKey), before.Annotations[markerKey]),
	}}
}
