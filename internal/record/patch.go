package record

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	pathUID         = "/metadata/uid"
	pathRevision    = "/metadata/resourceVersion"
	pathDeleted     = "/metadata/deletionTimestamp"
	pathLabels      = "/metadata/labels"
	pathAnnotations = "/metadata/annotations"
	pathOwners      = "/metadata/ownerReferences"
	pathHolder      = "/spec/holderIdentity"
	pathDuration    = "/spec/leaseDurationSeconds"
	pathAcquired    = "/spec/acquireTime"
	pathRenewed     = "/spec/renewTime"
	pathTransitions = "/spec/leaseTransitions"
)

// Patch is a JSON Patch (RFC 6902). Its test operations make it a compare-and-swap, on the API server and
// on every fake client.
type Patch []operation

// JSON returns the body of the request.
func (p Patch) JSON() []byte {
	body, _ := json.Marshal(p) // See value.
	return body
}

type operation struct {
	Op    string          `json:"op"`
	Path  string          `json:"path"`
	From  string          `json:"from,omitempty"`
	Value json.RawMessage `json:"value,omitempty"`
}

// value lists what a patch can carry. None of these can fail to encode.
type value interface {
	string | *string | types.UID | int32 | *int32 | *metav1.MicroTime | map[string]string |
		metav1.OwnerReference | []metav1.OwnerReference
}

// null matches an absent field in a test, and clears a field in an add.
var null *string

func encode[T value](v T) json.RawMessage {
	raw, _ := json.Marshal(v) // See value.
	return raw
}

func test[T value](path string, v T) operation {
	return operation{Op: "test", Path: path, Value: encode(v)}
}

func set[T value](path string, v T) operation {
	return operation{Op: "add", Path: path, Value: encode(v)}
}

func remove(path string) operation { return operation{Op: "remove", Path: path} }

// removeEntry sets a label or annotation first, since removing one that has gone would fail the whole patch.
func removeEntry(mapPath, key string) Patch {
	path := entryPath(mapPath, key)
	return Patch{set(path, ""), remove(path)}
}

var pointerEscaper = strings.NewReplacer("~", "~0", "/", "~1")

func entryPath(mapPath, key string) string { return mapPath + "/" + pointerEscaper.Replace(key) }

func annotationPath(key string) string { return entryPath(pathAnnotations, key) }

// setEntries adds want to the map at path, which was last seen as have, and keeps all other entries.
func setEntries(path string, have, want map[string]string) Patch {
	if len(have) == 0 && len(want) > 0 {
		// Adding the map unguarded would wipe one that has appeared since.
		return Patch{test(path, null), set(path, want)}
	}
	var p Patch
	for _, key := range slices.Sorted(maps.Keys(want)) {
		if old, ok := have[key]; !ok || old != want[key] {
			p = append(p, set(entryPath(path, key), want[key]))
		}
	}
	return p
}

// sameObject fails the patch if the Lease was deleted and made again.
func (r Record) sameObject() Patch {
	if r.UID == "" {
		return nil
	}
	return Patch{test(pathUID, r.UID)}
}

// notTerminating fails the patch if the Lease has been deleted, and only a finalizer keeps it.
func notTerminating() operation { return test(pathDeleted, null) }

// sameVersion fails the patch unless the Lease still has r's Version. It tests field by field: a test of
// the whole spec would never pass on a server whose Leases have a field that this build does not know.
func (r Record) sameVersion() Patch {
	p := append(r.sameObject(),
		test(pathHolder, r.Spec.HolderIdentity),
		test(pathRenewed, r.Spec.RenewTime),
		test(pathAcquired, r.Spec.AcquireTime),
		test(pathDuration, r.Spec.LeaseDurationSeconds),
		test(pathTransitions, r.Spec.LeaseTransitions),
	)
	if r.canRecur() && r.ResourceVersion != "" {
		p = append(p, test(pathRevision, r.ResourceVersion))
	}
	if r.canRecur() && r.Fake() {
		// Nothing else tells a registered name from its next registration there.
		p = append(p, test(pathAnnotations, r.Annotations))
	}
	return p
}
