package record

import "strconv"

// turnLabel has the queue slot of the waiter that was handed the Lease, until that waiter renews or releases.
// Waiters of format 2 select by it, to sleep through the turns of others.
const turnLabel = Prefix + "turn"

// HandOver ends an exclusive Lock's hold and starts that of a waiter, in one write. It applies only while
// the waiter's entry is there unchanged, so it lands after the write that made that entry, and not after
// the waiter has left.
func (q Queue) HandOver(to Entry, now Now) *Write {
	tests := Patch{test(annotationPath(entryKeys[to.Slot]), to.text)}
	next := Hold{Kind: Lock, Holder: to.Holder, TTL: to.TTL, Meta: Meta{
		Labels: map[string]string{turnLabel: strconv.Itoa(to.Slot)},
	}}
	return q.Clearing(q.r.succeed(tests, next, now), to.Holder, nil)
}

// HandOverLocally ends an exclusive Lock's hold and starts next, which another goroutine of the same Client
// waits for. It applies only if nothing was written since r, so it overtakes no process that has joined.
func (q Queue) HandOverLocally(next Hold, now Now) *Write {
	tests := Patch{test(pathAnnotations, q.r.Annotations)} // This serves a fake that has no resourceVersion.
	if q.r.ResourceVersion != "" {
		tests = Patch{test(pathRevision, q.r.ResourceVersion)}
	}
	return q.Clearing(q.r.succeed(tests, next, now), next.Holder, nil)
}

func (r Record) succeed(tests Patch, next Hold, now Now) *Write {
	tests = append(tests, test(pathHolder, r.Holder()), notTerminating())
	w := r.install(tests, next.Holder, next.TTL, next.Meta, r.describe(next, now.Stamp, r.nextTransitions(), now), now)
	// The release has worked if the holder has changed. The successor checks the rest.
	w.Upkeep, w.check = true, func(got Record) bool { return got.Holder() != r.Holder() }
	return w
}

// Grants reports whether the Lease has h's hold exactly as h's own write would have stored it.
func (r Record) Grants(h Hold) bool {
	have, _ := r.Find(h)
	return r.Complete(h) && have.Kind == h.Kind && r.covers(h.Holder, h.TTL, have.Acquired)
}

func (r Record) clearTurn() Patch {
	if _, ok := r.Labels[turnLabel]; !ok {
		return nil
	}
	return removeEntry(pathLabels, turnLabel)
}
