package record

import (
	"crypto/sha1" //nolint:gosec // Korifi's format.
	"encoding/hex"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

// A registered name is a Lease in Korifi's format. Its existence is the registration, and Korifi accepts
// no holder but these two.
const (
	nameUnlocked = "none"
	nameLocked   = "locked"

	nameMarker  = "name:"
	maxNameText = 4 << 10
)

// NameFormat is how the names of one entity type are stored.
type NameFormat struct {
	EntityType string
	Prefix     string // of the annotation keys, with its slash
}

// LeaseName returns the name of the Lease that registers name.
func (f NameFormat) LeaseName(name string) string {
	sum := sha1.Sum([]byte(f.EntityType + "::" + name)) //nolint:gosec // Korifi's format.
	return "n-" + hex.EncodeToString(sum[:])
}

// NameText returns as much of name as an annotation can show. Only the hash identifies it.
func NameText(name string) string {
	return strings.ToValidUTF8(name[:min(len(name), maxNameText)], "\uFFFD")
}

// Register creates the registration of name at r's key.
func (f NameFormat) Register(r Record, name string, owner types.NamespacedName, meta Meta) *Write {
	meta.Annotations = Merge(meta.Annotations, map[string]string{
		f.Prefix + "entity-type":     f.EntityType,
		f.Prefix + "namespace":       r.Key.Namespace,
		f.Prefix + "name":            NameText(name),
		f.Prefix + "owner-namespace": owner.Namespace,
		f.Prefix + "owner-name":      owner.Name,
	})
	return r.create(meta, coordinationv1.LeaseSpec{HolderIdentity: ptr.To(nameUnlocked)})
}

// Owner returns a registration's owner. Old records have none.
func (f NameFormat) Owner(r Record) types.NamespacedName {
	return types.NamespacedName{Namespace: r.Annotations[f.Prefix+"owner-namespace"], Name: r.Annotations[f.Prefix+"owner-name"]}
}

// NameUnlocked reports whether r is a registration at rest.
func (r Record) NameUnlocked() bool { return r.Holder() == nameUnlocked }

// NameLocked reports whether r is a locked registration.
func (r Record) NameLocked() bool { return r.Holder() == nameLocked }

// NameLockedBy reports whether r was locked by the LockName with this nonce.
func (r Record) NameLockedBy(nonce string) bool {
	return r.NameLocked() && r.Annotations[markerKey] == nameMarker+nonce
}

// WithDefaultTTL returns r with ttl as its duration if it has none. Korifi's locks have none, and must not
// last for ever.
func (r Record) WithDefaultTTL(ttl time.Duration) Record {
	if r.Spec.LeaseDurationSeconds == nil {
		r.Spec.LeaseDurationSeconds = ptr.To(seconds(ttl))
	}
	return r
}

// LockName locks a registration for ttl. Every locker has the same holder, so the marker says which it was.
func (r Record) LockName(nonce string, ttl time.Duration, now time.Time) *Write {
	return r.take(nameLocked, ttl, Meta{}.annotated(markerKey, nameMarker+nonce), now)
}

// UnlockName puts a registration back as Register made it.
func (r Record) UnlockName() *Write {
	p := append(r.sameVersion(),
		set(pathHolder, nameUnlocked),
		set(pathDuration, null), set(pathAcquired, null), set(pathRenewed, null), set(pathTransitions, null),
	)
	if _, marked := r.Annotations[markerKey]; marked {
		p = append(p, removeAnnotation(markerKey)...)
	}
	return &Write{Patch: p, Manager: holdManager, Upkeep: true}
}
