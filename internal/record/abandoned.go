package record

import "slices"

// abandonedKey names a dead holder whose work may be half done. A takeover stores it, and it stays until code has
// run inside the lock, in whichever process that is.
const abandonedKey = Prefix + "abandoned"

// Abandoned returns the dead holder that no code has yet been told of, or "".
func (r Record) Abandoned() string { return r.Annotations[abandonedKey] }

// Abandoning returns w, which takes or frees the Lease, made to store word of a dead holder too.
// It does without where there is no room.
func (r Record) Abandoning(w *Write, dead Holding) *Write {
	if r.AnnotationRoom() < holdReserve+len(dead.Name()) {
		return w
	}
	with := *w
	with.Patch = append(slices.Clip(w.Patch), set(annotationPath(abandonedKey), dead.Name()))
	return &with
}

// Telling returns w, made to remove the word of this dead holder too, if the Lease has that.
func (r Record) Telling(w *Write, holder string) *Write {
	if holder == "" || r.Abandoned() != holder {
		return w
	}
	with, path := *w, annotationPath(abandonedKey)
	with.Patch = append(slices.Clip(w.Patch), test(path, holder), remove(path))
	return &with
}
