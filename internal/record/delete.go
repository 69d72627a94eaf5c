package record

import (
	"cmp"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	deleterIdentity = "leaselock-delete"
	deleterTTL      = 15 * time.Second
)

// Idle reports whether the library created the Lease, and it has been free for d, or every Lock and Claim
// on it expired that long ago. A registered name is never idle.
func (r Reading) Idle(d time.Duration) bool {
	if r.Labels[managedByKey] != managedByValue || r.IsName() {
		return false
	}
	if len(r.Holdings) == 0 {
		last := cmp.Or(r.managers.written, r.freedAt(), r.Renewed())
		return !last.IsZero() && r.Now.Earliest.Sub(last) >= d
	}
	return r.Kind() != Foreign && !slices.ContainsFunc(r.Holdings, func(h Holding) bool { return r.untilOld(h) > -d })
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
	return &Write{Delete: &pre, ByWallClock: len(r.Holdings) > 0 && !r.IsName()}
}

// MarkForDelete takes the Lease in order to delete it. Fake clients need this: client-go's ignore a delete's
// preconditions and controller-runtime's reuses resourceVersions, so there only a holder can delete safely.
func (r Record) MarkForDelete(nonce string, now Now) *Write {
	holder := LockHolder(deleterIdentity, nonce)
	own := map[string]string{markerKey: string(Lock) + ":" + holder}
	for key, value := range r.Annotations {
		if key == termsKey || strings.HasPrefix(key, sharePrefix) {
			own[key] = value // Unmark may need them again.
		}
	}
	return r.take(holder, deleterTTL, Meta{}, own, now)
}

// MarkedBy returns the nonce of the MarkForDelete that holds the Lease, if one does.
func (r Record) MarkedBy() (nonce string, marked bool) {
	if r.Kind() != Lock {
		return "", false
	}
	return strings.CutPrefix(r.Holder(), LockHolder(deleterIdentity, ""))
}

// Unmark undoes a MarkForDelete whose delete failed, and gives the Lease back the hold that it had in before.
func (r Record) Unmark(before Record) *Write {
	return &Write{Manager: holdManager, Upkeep: true, Patch: Patch{
		test(pathHolder, r.Holder()),
		set(pathHolder, before.Spec.HolderIdentity),
		set(pathDuration, before.Spec.LeaseDurationSeconds),
		set(pathAcquired, before.Spec.AcquireTime),
		set(pathRenewed, before.Spec.RenewTime),
		set(annotationPath(markerKey), before.Annotations[markerKey]),
	}}
}

// ClockProbe returns a write to send as a dry run. The server dates its reply as it would a real one.
func (r Record) ClockProbe(now Now) *Write {
	if !r.Exists {
		return r.take(deleterIdentity, deleterTTL, Meta{}, nil, now)
	}
	return &Write{Patch: Patch{set(pathRenewed, r.nextRenewTime(now))}, Manager: holdManager, Dated: true}
}
