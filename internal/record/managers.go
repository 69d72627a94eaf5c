package record

import (
	"bytes"
	"encoding/json"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const pathManagers = "/metadata/managedFields"

// managers is what a Lease's managedFields tell: when it was written, by the server's clock, and by whom.
type managers struct {
	written, specWritten time.Time // zero without managedFields

	count      int
	holdIndex  int  // of holdManager's entry
	hold       bool // whether there is one
	queue      bool // whether queueManager has an entry
	others     []otherManager
	otherHolds bool // whether one of the others wrote holderIdentity
}

type otherManager struct {
	index  int
	fields json.RawMessage
}

func parseManagers(entries []metav1.ManagedFieldsEntry) managers {
	m := managers{count: len(entries)}
	for i, entry := range entries {
		fields := json.RawMessage("null")
		if entry.FieldsV1 != nil {
			if raw, err := entry.FieldsV1.MarshalJSON(); err == nil {
				fields = raw
			}
		}
		if entry.Time != nil {
			m.written = later(m.written, entry.Time.Time)
		}
		// An annotation named "spec" or "holderIdentity" matches too, which errs on the safe side.
		if entry.Time != nil && bytes.Contains(fields, []byte(`"f:spec"`)) {
			m.specWritten = later(m.specWritten, entry.Time.Time)
		}
		switch entry.Manager {
		case holdManager:
			m.hold, m.holdIndex = true, i
		case queueManager:
			m.queue = true
		default:
			m.others = append(m.others, otherManager{index: i, fields: fields})
			m.otherHolds = m.otherHolds || bytes.Contains(fields, []byte(`"f:holderIdentity"`))
		}
	}
	return m
}

// stillOurs fails a queue write if another implementation has taken the Lease since r, or anchor has left.
//
// Testing the holder does that, and is the fallback. But it also fails at every hand-over between our own
// holders, which on a busy Lease keeps a waiter out of the queue just when it needs to be in it. Whoever else
// writes holderIdentity gains or changes an entry in managedFields, so it is enough to test that the other
// managers are as they were, that ours are still there, and that there are no more.
func (r Record) stillOurs(anchor *Waiter) Patch {
	p, m := r.sameObject(), r.managers
	if anchor != nil {
		p = append(p, test(entryPath(pathAnnotations, anchor.key), r.Annotations[anchor.key]))
	}
	if r.Fake() || !m.hold || m.otherHolds || m.queue && anchor == nil {
		return append(p, test(pathHolder, r.Spec.HolderIdentity))
	}
	at := func(i int) string { return pathManagers + "/" + strconv.Itoa(i) }
	for _, other := range m.others {
		p = append(p, operation{Op: "test", Path: at(other.index) + "/fieldsV1", Value: other.fields})
	}
	// With a queue, our two entries change places as they are written. The anchor vouches for both then: it
	// belongs to one, and the other can only vanish with the marker, when the annotations are replaced.
	if !m.queue {
		p = append(p, test(at(m.holdIndex)+"/manager", holdManager))
	}
	// JSON Patch cannot test a length. Append a probe, see where it lands, and take it out again.
	return append(p, set(pathManagers+"/-", "probe"), test(at(m.count), "probe"), remove(at(m.count)))
}
