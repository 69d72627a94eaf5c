package record

import (
	"time"

	"k8s.io/utils/ptr"
)

// UntilLapsed returns how long the holder may still count on its hold: the earliest that it can end.
// See UntilExpired for the arguments.
func (r Record) UntilLapsed(unchanged time.Duration, now Now, skew time.Duration) time.Duration {
	left := r.UntilExpired(unchanged, now, skew)
	if left == Forever || r.Free() {
		return left
	}
	start := r.Renewed()
	switch {
	case start.IsZero():
		start = r.managers.specWritten
	case now.Server && !r.managers.specWritten.IsZero() && start.After(r.managers.specWritten.Add(truncation)):
		start = r.managers.specWritten // The writer's clock was ahead.
	}
	if start.IsZero() {
		return left
	}
	return min(left, start.Add(r.TTL()).Sub(now.Latest))
}

// ClaimedBy reports whether holder is on the Lease, other than as a Lock.
func (r Record) ClaimedBy(holder string) bool { return r.Holder() == holder && r.Kind() != Lock }

// Complete reports whether the record has every field of a hold, and all of meta.
func (r Record) Complete(meta Meta) bool {
	return r.Spec.LeaseDurationSeconds != nil && !r.Acquired().IsZero() && !r.Renewed().IsZero() && len(r.add(meta)) == 0
}

// Unclaim frees a Claim. Its holder can come again under the same name, so the whole Version is tested.
func (r Record) Unclaim(now time.Time) *Write { return r.free(r.sameVersion(), now) }

// SameAcquisition reports whether r shows the acquisition that seen does, however often renewed since.
func (r Record) SameAcquisition(seen Record) bool {
	return r.UID == seen.UID && r.Holder() == seen.Holder() &&
		ptr.Equal(r.Spec.LeaseTransitions, seen.Spec.LeaseTransitions) &&
		(seen.Acquired().IsZero() || r.Acquired().Equal(seen.Acquired())) // A renewal fills in a missing one.
}

// Evict frees the acquisition in r, however often it has been renewed since.
func (r Record) Evict(now time.Time) *Write {
	return r.free(append(r.sameObject(),
		test(pathHolder, r.Spec.HolderIdentity),
		test(pathAcquired, r.Spec.AcquireTime),
		test(pathTransitions, r.Spec.LeaseTransitions),
	), now)
}
