// Package txn is the one loop that every change to a Lease goes through: read, decide, write, and recover
// from whatever went wrong.
package txn

import (
	"context"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

var (
	// ErrAltered means that a write was stored, but not as it was sent.
	ErrAltered = errors.New("the server accepted a write but stored something else: " +
		"exempt the Lease's spec and its leaselock/ annotations from mutating admission")

	// errContended ends a call that kept losing races. It is a Conflict, as any other contended write gives.
	errContended = apierrors.NewConflict(coordinationv1.Resource("leases"), "",
		errors.New("it changed between every read and write; try again"))
)

// Source says where a View came from.
type Source int

// The sources, from the least to the most trusted.
const (
	Unread     Source = iota // there is no view yet
	Remembered               // from earlier: good enough to try a conditional write on, but not to answer from
	Observed                 // from a read or a watch
	Written                  // the reply to the caller's own write
)

// A View is a Reading, and where it came from.
type View struct {
	record.Reading
	Source Source
	Sent   time.Time // when the write was sent, if Source is Written
}

// Hint returns v as something that may no longer be true.
func (v View) Hint() View {
	v.Source = min(v.Source, Remembered)
	return v
}

// Stale returns v marked to be read again. It keeps the count of how long each hold has stood.
func (v View) Stale() View {
	v.Source = Unread
	return v
}

// Facts is what a Run has learned from its requests.
type Facts struct {
	Unsure bool // a write may have landed, though it did not succeed
	Races  int  // how many writes found their condition false

	ReadTook time.Duration // by the last read, with its retries
}

// A Decision looks at a Lease and returns the write to try, or else nil and the caller's answer.
type Decision func(View, Facts) (*record.Write, error)

// Result is how a Run ended.
type Result struct {
	View // the last one
	Facts
	// Displaced lists the expired holds that were ended by a write that landed, or may have.
	Displaced []record.Holding
}

// A Lease is the way to one Lease, through one Client.
type Lease struct {
	Store  *store.Store
	Memory *Memory
	Key    types.NamespacedName
	Skew   time.Duration // how far clocks may disagree
}

// Recall returns the Lease as the Client's last write left it, or an Unread view.
func (l Lease) Recall() View { return l.Memory.recall(l.Key) }

// Newest returns v as a hint, or else the reply to a later write of the Client's.
func (l Lease) Newest(v View) View {
	own := l.Recall()
	if later, known := own.Follows(v.Record); later && known && own.UID == v.UID {
		return own
	}
	return v.Hint()
}

// Observe turns a Record that has just arrived into a View. The caller's previous View keeps the count of
// how long each hold has stood, should the Client have forgotten it.
func (l Lease) Observe(r record.Record, prev View) View {
	v := l.Memory.note(r, Observed)
	v.Seen = v.Seen.After(prev.Seen)
	return l.AtPresent(v)
}

// AtPresent returns v with the clocks read anew.
func (l Lease) AtPresent(v View) View {
	v.Now, v.Skew, v.Ended = l.Store.Now(), l.Skew, l.Memory.ended
	return v
}

// Read reads the Lease.
func (l Lease) Read(ctx context.Context) (View, error) {
	res, err := l.Run(ctx, Brief(), View{}, func(View, Facts) (*record.Write, error) { return nil, nil })
	return res.View, err
}

// Run asks decide about the Lease, starting from the View given, until a write succeeds or decide has an
// answer. A write succeeds only if the server stored what was sent.
func (l Lease) Run(ctx context.Context, p Policy, from View, decide Decision) (Result, error) {
	r := run{lease: l, retry: newRetrier(ctx, p, l.Store, l.Key.Namespace), Result: Result{View: from}}
	err := r.loop(ctx, decide)
	r.View = l.AtPresent(r.View)
	return r.Result, err
}

// run is the state of one Run.
type run struct {
	Result
	lease Lease
	retry *retrier

	askedTime, redated bool // each is done once at most
}

func (r *run) loop(ctx context.Context, decide Decision) error {
	for {
		if r.Source == Unread {
			if err := r.read(ctx); err != nil {
				return err
			}
		}
		r.View = r.lease.AtPresent(r.View)
		w, answer := decide(r.View, r.Facts)
		var err error
		switch {
		case w == nil && r.Source != Remembered:
			return answer
		case w == nil:
			r.View = r.Stale()
		case ctx.Err() != nil:
			return Interrupted(ctx, r.retry.last)
		case r.needsServerTime(w):
			err = r.askTime(ctx, w)
		default:
			var done bool
			done, err = r.write(ctx, w)
			if done {
				return err
			}
		}
		if err != nil {
			return err
		}
	}
}

// needsServerTime reports whether w rests on a clock that no second one has confirmed.
func (r *run) needsServerTime(w *record.Write) bool {
	return !r.askedTime && !r.Fake() && (w.Dated && !w.Upkeep && r.Now.Disputed || w.ByWallClock && !r.Now.Checked)
}

func (r *run) askTime(ctx context.Context, w *record.Write) error {
	_, _, err := attempt(ctx, r.retry, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, r.lease.Store.CheckClock(ctx, r.Record)
	})
	fault := store.FaultOf(err)
	switch {
	case err == nil:
		r.askedTime = true
		return nil
	case fault == store.Race:
		r.View = r.Stale()
		return r.retry.afterRace(ctx)
	case fault == store.Rejected, fault == store.Permanent && apierrors.IsForbidden(err),
		fault == store.Denied && w.Delete != nil:
		// Admission refuses the question, or Prune's role does. With no second clock, a hold can only be outwaited.
		r.askedTime, r.lease.Skew = true, record.Forever
		return nil
	}
	return r.retry.afterFault(ctx, err)
}

func (r *run) read(ctx context.Context) error {
	began := time.Now()
	fresh, err := fetch(ctx, r.retry, func(ctx context.Context) (record.Record, error) {
		return r.lease.Store.Get(ctx, r.lease.Key)
	})
	if err == nil {
		r.View, r.ReadTook = r.lease.Observe(fresh, r.View), time.Since(began)
	}
	return err
}

// write sends w. Unless it is done, it leaves the View to decide on next.
func (r *run) write(ctx context.Context, w *record.Write) (done bool, err error) {
	writeCtx, stop := r.retry.linger(ctx)
	sent := time.Now()
	reply, hedged, err := attempt(writeCtx, r.retry, func(ctx context.Context) (record.Record, error) {
		return r.lease.Store.Write(ctx, r.lease.Key, w)
	})
	stop()
	mayHaveLanded := err == nil || hedged || store.MayHaveLanded(err)
	if mayHaveLanded && len(w.Displaced) > 0 {
		r.Displaced = w.Displaced
	}
	if err != nil {
		r.Unsure = r.Unsure || mayHaveLanded
		return false, r.afterFailure(ctx, w, err)
	}

	before, v := r.View, r.lease.Memory.note(reply, Written)
	v.Seen, v.Sent = v.Seen.After(before.Seen), sent
	r.View = r.lease.AtPresent(v)
	switch {
	case !w.Stored(reply):
		r.Unsure = true
		return true, ErrAltered
	case w.Dated && !r.redated && clockWasWrong(before.Now, r.Now):
		// Others would misjudge the hold by the time that it shows. Have the caller write it again.
		r.Unsure, r.redated, r.Source = true, true, Observed
		return false, nil
	}
	return true, nil
}

func clockWasWrong(before, after record.Now) bool {
	offset := func(n record.Now) time.Duration { return n.Stamp.Sub(n.Local.Round(0)) }
	return (offset(after) - offset(before)).Abs() > 2*time.Second
}

// afterFailure finds out what to decide on, now that w has failed with err.
func (r *run) afterFailure(ctx context.Context, w *record.Write, err error) error {
	before, fault := r.View, store.FaultOf(err)
	r.View = r.Hint()
	switch {
	case fault == store.Race || fault == store.Rejected:
		if fault == store.Race {
			r.Races++
		}
		if err := r.retry.afterRace(ctx); err != nil {
			return err
		}
	case fault == store.Denied && !r.lease.Store.HasWorked(r.Key.Namespace, err):
		return r.afterFirstDenial(ctx, err)
	default:
		// Sending a conditional write again is safe, and needs no read. But a fake ignores a delete's
		// preconditions, and an error that comes twice may be a failed test in other words.
		if w.Delete != nil || fault == store.Unknown || r.retry.faults%2 == 1 {
			r.View = r.Stale()
		}
		return r.retry.afterFault(ctx, err)
	}
	if err := r.read(ctx); err != nil {
		return err
	}
	same := r.Version() == before.Version()
	switch {
	case fault == store.Rejected && same && r.AnnotationRoom() == before.AnnotationRoom():
		return r.retry.afterFault(ctx, err) // The tests would have passed, so this is a denial.
	case r.Exists && same && r.ResourceVersion == before.ResourceVersion && r.ResourceVersion != "":
		return r.retry.afterFault(ctx, errContended) // Reads lag behind writes.
	}
	return nil
}

// afterFirstDenial handles the refusal of a verb that was never tried before. If a read is refused too, though
// reads have worked, the server is refusing everything for a moment. Otherwise the role is wrong.
func (r *run) afterFirstDenial(ctx context.Context, denial error) error {
	doubts := r.retry.doubts
	if err := r.read(ctx); err != nil {
		return denial
	}
	if r.retry.doubts > doubts || apierrors.IsUnauthorized(denial) && doubts == 0 {
		r.retry.doubts++
		return nil
	}
	return r.retry.afterFault(ctx, denial)
}

// Interrupted returns the error of an ended context, with its cause and with what was in the way, if anything.
func Interrupted(ctx context.Context, obstacle error) error {
	err := ctx.Err()
	if cause := context.Cause(ctx); !errors.Is(err, cause) {
		err = fmt.Errorf("%w: %w", err, cause)
	}
	if obstacle == nil {
		return err
	}
	return fmt.Errorf("%w: %w", err, obstacle)
}
