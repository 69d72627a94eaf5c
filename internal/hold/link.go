package hold

import (
	"context"
	"maps"
	"sync"
)

// A link is a context that ends with its parent, or with a hold.
type link struct {
	ctx    context.Context //nolint:containedctx // It is the link.
	cancel context.CancelCauseFunc
	owner  *links
	parent *link // nil unless its parent is a link too
}

func (l *link) endsWith(owner *links) bool {
	return l != nil && (l.owner == owner || l.parent.endsWith(owner))
}

// links is the contexts that end with one hold. They are ended directly, since context.AfterFunc would do it
// too late, on another goroutine.
type links struct {
	mu       sync.Mutex
	byParent map[<-chan struct{}]*link
	sweepAt  int   // the size at which links that have ended are dropped
	cause    error // set once the hold has ended
}

func (ls *links) link(ctx context.Context, parent *link) *link {
	done, fresh := ctx.Done(), &link{owner: ls, parent: parent}
	fresh.ctx, fresh.cancel = context.WithCancelCause(ctx)
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.cause != nil {
		fresh.cancel(ls.cause)
		return fresh
	}
	// Contexts that were cancelled before their first use all have the same Done channel, whatever the cause.
	if fresh.ctx.Err() != nil {
		return fresh
	}
	if known := ls.byParent[done]; known != nil {
		fresh.cancel(nil)
		return known
	}
	if len(ls.byParent) >= ls.sweepAt {
		live := map[<-chan struct{}]*link{}
		maps.Copy(live, ls.byParent)
		maps.DeleteFunc(live, func(_ <-chan struct{}, l *link) bool { return l.ctx.Err() != nil })
		ls.byParent, ls.sweepAt = live, 2*len(live)+8
	}
	ls.byParent[done] = fresh
	return fresh
}

// end ends every link, now and from now on. Only its first call has any effect.
func (ls *links) end(cause error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.cause != nil {
		return
	}
	for _, l := range ls.byParent {
		l.cancel(cause)
	}
	ls.cause, ls.byParent = cause, nil
}
