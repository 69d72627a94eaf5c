package memstore

import (
	"encoding/json"
	"errors"
	"strings"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

var errDoesNotApply = errors.New("the patch does not apply")

type operation struct {
	Op, Path string
	Value    json.RawMessage
}

// applyPatch changes lease by a JSON Patch. Taking the Lease to JSON and back is most of what a simulation
// would cost, so the operations that nearly every patch is made of are done on the struct.
func applyPatch(lease *coordinationv1.Lease, body []byte) error {
	var ops []operation
	if err := json.Unmarshal(body, &ops); err != nil {
		return err
	}
	patched := lease.DeepCopy()
	for _, op := range ops {
		switch known, applies := op.applyTo(patched); {
		case !known:
			return applyAsJSON(lease, body)
		case !applies:
			return errDoesNotApply
		}
	}
	*lease = *patched
	return nil
}

// applyAsJSON does it as the server does.
func applyAsJSON(lease *coordinationv1.Lease, body []byte) error {
	patch, patchErr := jsonpatch.DecodePatch(body)
	doc, err := json.Marshal(lease)
	err = errors.Join(patchErr, err)
	if err == nil {
		doc, err = patch.Apply(doc)
	}
	if err != nil {
		return err
	}
	*lease = coordinationv1.Lease{}
	return json.Unmarshal(doc, lease)
}

func (op operation) applyTo(l *coordinationv1.Lease) (known, applies bool) {
	switch op.Path {
	case "/spec/holderIdentity":
		return onField(op, &l.Spec.HolderIdentity, ptr.Equal)
	case "/spec/leaseDurationSeconds":
		return onField(op, &l.Spec.LeaseDurationSeconds, ptr.Equal)
	case "/spec/leaseTransitions":
		return onField(op, &l.Spec.LeaseTransitions, ptr.Equal)
	case "/spec/acquireTime":
		return onField(op, &l.Spec.AcquireTime, (*metav1.MicroTime).Equal)
	case "/spec/renewTime":
		return onField(op, &l.Spec.RenewTime, (*metav1.MicroTime).Equal)
	case "/metadata/deletionTimestamp":
		return onField(op, &l.DeletionTimestamp, (*metav1.Time).Equal)
	case "/metadata/uid":
		return op.Op == "test", string(op.Value) == `"`+string(l.UID)+`"`
	}
	if key, ok := strings.CutPrefix(op.Path, "/metadata/annotations/"); ok {
		return onEntry(op, l.Annotations, key)
	}
	if key, ok := strings.CutPrefix(op.Path, "/metadata/labels/"); ok {
		return onEntry(op, l.Labels, key)
	}
	return false, false
}

func onField[T any](op operation, field **T, equal func(a, b *T) bool) (known, applies bool) {
	var value *T
	switch {
	case json.Unmarshal(op.Value, &value) != nil:
	case op.Op == "test":
		return true, equal(*field, value)
	case op.Op == "add":
		*field = value
		return true, true
	}
	return false, false
}

var pointerUnescaper = strings.NewReplacer("~1", "/", "~0", "~")

func onEntry(op operation, entries map[string]string, escapedKey string) (known, applies bool) {
	if len(entries) == 0 {
		return false, false
	}
	key := pointerUnescaper.Replace(escapedKey)
	var value *string
	if old, ok := entries[key]; ok {
		value = &old
	}
	if op.Op == "remove" {
		delete(entries, key)
		return true, value != nil
	}
	known, applies = onField(op, &value, ptr.Equal)
	if value != nil {
		entries[key] = *value
	}
	return known && (value != nil || op.Op == "test"), applies
}
