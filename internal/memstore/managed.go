package memstore

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// A fieldName is a field of the spec, a label or an annotation.
type fieldName struct{ section, key string }

// owners says which manager last changed each field.
type owners map[fieldName]string

// after returns the owners and the managedFields of a Lease that a write has changed from old.
func (o owners) after(old, lease *coordinationv1.Lease, opts Options) (owners, []metav1.ManagedFieldsEntry) {
	next, touched, dated := maps.Clone(o), map[string]bool{}, false
	if next == nil {
		next = owners{}
	}
	note := func(section, key string, same, present bool) {
		name := fieldName{section, key}
		if same || present && next[name] == opts.Manager {
			dated = dated || !same
			return
		}
		touched[next[name]] = true
		delete(next, name)
		if present {
			next[name], touched[opts.Manager], dated = opts.Manager, true, true
		}
	}
	was, is := old.Spec, lease.Spec
	note("spec", "holderIdentity", ptr.Equal(was.HolderIdentity, is.HolderIdentity), is.HolderIdentity != nil)
	note("spec", "leaseDurationSeconds", ptr.Equal(was.LeaseDurationSeconds, is.LeaseDurationSeconds),
		is.LeaseDurationSeconds != nil)
	note("spec", "leaseTransitions", ptr.Equal(was.LeaseTransitions, is.LeaseTransitions), is.LeaseTransitions != nil)
	note("spec", "acquireTime", was.AcquireTime.Equal(is.AcquireTime), is.AcquireTime != nil)
	note("spec", "renewTime", was.RenewTime.Equal(is.RenewTime), is.RenewTime != nil)
	noteMap := func(section string, was, is map[string]string) {
		for key, value := range is {
			before, had := was[key]
			note(section, key, had && before == value, true)
		}
		for key := range was {
			if _, kept := is[key]; !kept {
				note(section, key, false, false)
			}
		}
	}
	noteMap("labels", old.Labels, lease.Labels)
	noteMap("annotations", old.Annotations, lease.Annotations)

	entries := slices.Clone(old.ManagedFields)
	isOwn := func(e metav1.ManagedFieldsEntry) bool { return e.Manager == opts.Manager }
	if dated && !slices.ContainsFunc(entries, isOwn) {
		entries = append(entries, metav1.ManagedFieldsEntry{
			Manager: opts.Manager, Operation: metav1.ManagedFieldsOperationUpdate,
		})
	}
	for i, e := range entries {
		if touched[e.Manager] {
			entries[i].FieldsV1 = next.fieldsOf(e.Manager)
		}
		if dated && e.Manager == opts.Manager {
			entries[i].Time = &metav1.Time{Time: time.Now().Add(opts.ClockAhead).Truncate(time.Second)}
		}
	}
	entries = slices.DeleteFunc(entries, func(e metav1.ManagedFieldsEntry) bool { return e.FieldsV1 == nil })
	slices.SortFunc(entries, func(a, b metav1.ManagedFieldsEntry) int {
		return cmp.Or(a.Time.Compare(b.Time.Time), cmp.Compare(a.Manager, b.Manager))
	})
	return next, entries
}

// fieldsOf returns nil if manager owns nothing.
func (o owners) fieldsOf(manager string) *metav1.FieldsV1 {
	type set = map[string]struct{}
	sections := map[string]set{}
	for name, owner := range o {
		if owner != manager {
			continue
		}
		if sections[name.section] == nil {
			sections[name.section] = set{}
		}
		sections[name.section]["f:"+name.key] = struct{}{}
	}
	if len(sections) == 0 {
		return nil
	}
	type metadata struct {
		Annotations set `json:"f:annotations,omitempty"`
		Labels      set `json:"f:labels,omitempty"`
	}
	raw, _ := json.Marshal(struct { // Sets of strings cannot fail to encode.
		Metadata metadata `json:"f:metadata,omitzero"`
		Spec     set      `json:"f:spec,omitempty"`
	}{metadata{sections["annotations"], sections["labels"]}, sections["spec"]})
	fields := &metav1.FieldsV1{}
	_ = fields.UnmarshalJSON(raw) // It only copies.
	return fields
}
