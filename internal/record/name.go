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
	return &Write{
		Create: r.newLease(meta, coordinationv1.LeaseSpec{HolderIdentity: ptr.To(nameUnlocked)}), Manager: holdManager,
		check: func(got Record) bool { return got.NameUnlocked() && f.Owner(got) == owner },
	}
}

// Owner returns a registration's owner. Old records have none.
func (f NameFormat) Owner(r Record) types.NamespacedName {
	return types.NamespacedName{
		Namespace: r.Annotations[f.Prefix+"owner-namespace"], Name: r.Annotations[f.Prefix+"owner-name"],
	}
}

// IsName reports whether r is a registration. No Lock or Claim may take it, and Prune leaves it alone.
func (r Record) IsName() bool {
	if !strings.HasPrefix(r.Key.Name, "n-") || len(r.Key.Name) != len("n-")+2*sha1.Size {
		return false
	}
	for key := range r.Annotations {
		if strings.HasSuffix(key, "/entity-type") {
			return true
		}
	}
	return r.Kind() == Foreign && (r.NameUnlocked() || r.NameLocked())
}

// NameUnlocked reports whether r is a registration at rest.
func (r Record) NameUnlocked() bool { return r.Holder() == nameUnlocked }

// NameLocked reports whether r is a locked registration.
func (r Record) NameLocked() bool { return r.Holder() == nameLocked }

// NameLockedBy reports whether r was locked by the LockName with this nonce.
func (r Record) NameLockedBy(nonce string) bool {
	return r.NameLocked() && r.Annotations[markerKey] == nameMarker+nonce
}

// UntilNameUnlocked returns how long a registration stays locked. A lock with no duration of its own, as
// Korifi writes it, lasts for defaultTTL.
func (r Reading) UntilNameUnlocked(defaultTTL time.Duration) time.Duration {
	if r.Free() || r.NameUnlocked() {
		return 0
	}
	lock := r.Holdings[0]
	if lock.TTL == Forever {
		lock.TTL = defaultTTL
	}
	return r.UntilExpired(lock)
}

// LockName locks a registration for ttl. Every locker has the same holder, so the marker says which it was.
func (r Reading) LockName(nonce string, ttl time.Duration) *Write {
	w := r.take(nameLocked, ttl, Meta{}, map[string]string{markerKey: nameMarker + nonce}, r.Now)
	w.ByWallClock = r.NameLocked() && !r.NameLockedBy(nonce)
	return w
}

// UnlockName puts a registration back as Register made it.
func (r Record) UnlockName() *Write {
	p := append(r.sameVersion(),
		set(pathHolder, nameUnlocked),
		set(pathDuration, null), set(pathAcquired, null), set(pathRenewed, null), set(pathTransitions, null),
	)
	if _, marked := r.Annotations[markerKey]; marked {
		p = append(p, removeEntry(pathAnnotations, markerKey)...)
	}
	return &Write{Patch: p, Manager: holdManager, Upkeep: true, check: Record.NameUnlocked}
}
