package store

import (
	"context"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	minRewatch = 50 * time.Millisecond
	maxRewatch = 5 * time.Second
)

// Feed follows one Lease by watch, and opens the watch again when it breaks. It keeps only the newest
// state, so a slow reader never holds up the stream.
type Feed struct {
	changes chan *coordinationv1.Lease
	broken  atomic.Bool
	stop    context.CancelFunc
}

// Follow starts a Feed of what happens to a Lease after from. The caller must Stop it.
func (s *Store) Follow(ctx context.Context, from record.Record) *Feed {
	ctx, stop := context.WithCancel(ctx)
	f := &Feed{changes: make(chan *coordinationv1.Lease, 1), stop: stop}
	go f.run(ctx, s.backend, from)
	return f
}

// Changes delivers the Lease's newest state. A nil means that something may have changed: read it.
func (f *Feed) Changes() <-chan *coordinationv1.Lease { return f.changes }

// Broken reports that the watch has failed or closed, so that for now the caller must poll.
func (f *Feed) Broken() bool { return f.broken.Load() }

// Stop ends the Feed.
func (f *Feed) Stop() { f.stop() }

func (f *Feed) run(ctx context.Context, b backend, from record.Record) {
	opts := metav1.ListOptions{
		FieldSelector:   fields.OneTermEqualSelector(metav1.ObjectNameField, from.Key.Name).String(),
		ResourceVersion: from.ResourceVersion,
	}
	gap := from.Fake() // Fakes start a watch from the present, whatever is asked.
	for pause := minRewatch; ; pause = min(2*pause, maxRewatch) {
		w, err := b.watch(ctx, from.Key.Namespace, opts)
		if err == nil && w != nil {
			f.broken.Store(false)
			if gap {
				f.publish(nil)
			}
			f.drain(ctx, w, from.Key.Name)
		}
		if !f.broken.Swap(true) {
			f.publish(nil)
		}
		if err != nil && classify(verbWatch, err) == Lasting && !apierrors.IsResourceExpired(err) && !apierrors.IsGone(err) {
			return
		}
		// The Lease's own resourceVersion may be too old to watch from, so start from any and read again.
		opts.ResourceVersion, gap = "0", true
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait.Jitter(pause, 1)):
		}
	}
}

func (f *Feed) drain(ctx context.Context, w watch.Interface, name string) {
	defer w.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case event, open := <-w.ResultChan():
			if !open || event.Type == watch.Error {
				return
			}
			// Fakes ignore the field selector.
			if object, ok := event.Object.(metav1.Object); ok && object.GetName() == name {
				f.publish(leaseIn(event))
			}
		}
	}
}

func leaseIn(event watch.Event) *coordinationv1.Lease {
	if event.Type == watch.Deleted {
		return nil
	}
	switch object := event.Object.(type) {
	case *coordinationv1.Lease:
		return object
	case *unstructured.Unstructured:
		if lease, err := toLease(object); err == nil {
			return lease
		}
	}
	return nil
}

// publish replaces any unread state. Only run's goroutine sends, so the send cannot block.
func (f *Feed) publish(lease *coordinationv1.Lease) {
	select {
	case <-f.changes:
	default:
	}
	f.changes <- lease
}
