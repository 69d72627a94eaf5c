package hold

import (
	"context"
	"errors"
	"testing"

	"github.com/leaselock/leaselock/internal/errs"
)

func TestLinksEndWithTheirHoldOrTheirParent(t *testing.T) {
	var ls links
	parent, cancel := context.WithCancel(t.Context())
	cancelled, other := ls.link(parent, nil), ls.link(t.Context(), nil)
	if ls.link(parent, nil) != cancelled {
		t.Error("contexts with one parent do not share a link")
	}
	cancel()
	if cancelled.ctx.Err() == nil || other.ctx.Err() != nil {
		t.Error("a parent's end has not ended exactly its own link")
	}
	ls.end(errs.ErrLost)
	ls.end(context.Canceled)
	for _, l := range []*link{other, ls.link(t.Context(), nil)} {
		if cause := context.Cause(l.ctx); !errors.Is(cause, errs.ErrLost) {
			t.Errorf("the cause is %v, want the first that the hold ended with", cause)
		}
	}
}

func TestLinksThatHaveEndedAreDropped(t *testing.T) {
	var ls links
	for range 1000 {
		parent, cancel := context.WithCancel(t.Context())
		ls.link(parent, nil)
		cancel()
	}
	if len(ls.byParent) > 10 {
		t.Errorf("%d links are kept", len(ls.byParent))
	}
}
