package record

import (
	"bytes"
	"encoding/json"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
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

	ownRenewTime              bool // whether holdManager wrote renewTime
	queuePinned               bool // whether queueManager owns queuedLabel, and so keeps its entry
	holdWritten, queueWritten time.Time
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
		written := ptr.Deref(entry.Time, metav1.Time{}).Time
		m.written = later(m.written, written)
		// An annotation named "spec" or "holderIdentity" matches too, which errs on the safe side.
		if bytes.Contains(fields, []byte(`"f:spec"`)) {
			m.specWritten = later(m.specWritten, written)
		}
		switch entry.Manager {
		case holdManager:
			m.hold, m.holdIndex, m.holdWritten = true, i, written
			m.ownRenewTime = bytes.Contains(fields, []byte(`"f:renewTime"`))
		case queueManager:
			m.queue, m.queueWritten = true, written
			m.queuePinned = bytes.Contains(fields, []byte(`"f:`+queuedLabel+`"`))
		default:
			m.others = append(m.others, otherManager{index: i, fields: fields})
			m.otherHolds = m.otherHolds || bytes.Contains(fields, []byte(`"f:holderIdentity"`))
		}
	}
	return m
}

// ServerTime returns when the API server stored w, by its own clock and cut to the second, given its reply.
// It returns zero if the reply does not say: the server dates only a write that adds or changes a field.
func (w *Write) ServerTime(reply Record) time.Time {
	switch {
	case reply.Fake():
	case w.Dated:
		return reply.managers.holdWritten
	case w.Manager == queueManager && w.check != nil: // A join.
		return reply.managers.queueWritten
	}
	return time.Time{}
}

// stillOurs fails a queue write if another implementation has taken the Lease since r, or anchor has left.
//
// Testing the holder does that, and is the fallback. But it also fails at every hand-over between our own
// holders, which on a busy Lease keeps a waiter out of the queue just when it needs to be in it. Whoever else
// writes holderIdentity gains or changes an entry in managedFields, so it is enough to test that the other
// managers are as they were, that ours are still there, and that there are no more. Testing the holder alone costs
// a busy lock three times the requests, and two fifths more time.
func (r Record) stillOurs(anchor *Entry) Patch {
	p, m := r.sameObject(), r.managers
	if anchor != nil {
		p = append(p, test(annotationPath(entryKeys[anchor.Slot]), anchor.text))
	} else if m.queuePinned {
		p = append(p, test(entryPath(pathLabels, queuedLabel), r.Labels[queuedLabel]))
	}
	_, marked := r.Annotations[markerKey]
	vouchedFor := !m.queue || anchor != nil || m.queuePinned && marked
	if r.Fake() || !m.hold || m.otherHolds || !vouchedFor {
		return append(p, test(pathHolder, r.Spec.HolderIdentity))
	}
	at := func(i int) string { return pathManagers + "/" + strconv.Itoa(i) }
	for _, other := range m.others {
		p = append(p, operation{Op: "test", Path: at(other.index) + "/fieldsV1", Value: other.fields})
	}
	// With a queue, our two entries change places as they are written. The anchor or queuedLabel vouches for
	// one. The other can only vanish with the marker, when the annotations are replaced, and the marker's
	// presence is tested in its place.
	if !m.queue {
		p = append(p, test(at(m.holdIndex)+"/manager", holdManager))
	} else if anchor == nil {
		// Moving an annotation onto itself changes nothing, and fails if it has gone.
		p = append(p, operation{Op: "move", From: annotationPath(markerKey), Path: annotationPath(markerKey)})
	}
	// JSON Patch cannot test a length. Append a probe, see where it lands, and take it out again.
	return append(p, set(pathManagers+"/-", "probe"), test(at(m.count), "probe"), remove(at(m.count)))
}
