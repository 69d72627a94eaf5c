// Package claim has the decisions of Claim, Extend, Unclaim and ForceRelease.
package claim

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
	"github.com/leaselock/leaselock/internal/waitlist"
)

// A Request is one call of Claim or Extend. Its Identity is the holder's name.
type Request struct {
	*acquire.Request
	ExtendOnly          bool
	RenewBelow, MaxHold time.Duration // zero for none
	Payload             record.Payload
	Object              *HolderObject // nil for none
	// Gone, if set, reports whether the holder of another's live Claim no longer exists.
	Gone func(context.Context, txn.View, record.Holding) (bool, error)
}

// A Result is how a Request ended.
type Result struct {
	txn.View
	Began bool // it began a Claim, and did not renew one
}

// Run claims or renews. Inside a Waitlist it uses the request's turn, and has the request wait if it is refused.
// retryAfter gives a refusal's advice.
func (r Request) Run(ctx context.Context, retryAfter func(error) time.Duration) (Result, error) {
	c := &claimer{Request: r, hold: record.Hold{
		Kind: record.Claim, Holder: r.Identity, Nonce: chance.From(ctx).Nonce(),
		TTL: r.TTL, Limit: r.Limit, Reason: r.Reason, Meta: r.Meta, Payload: r.Payload,
	}}
	r.EndBatch(ctx)
	var ask *waitlist.Ask
	if !r.ExtendOnly {
		ask = waitlist.VisitIn(ctx).Ask(waitlist.Claim, waitlist.Want{Request: r.Request})
	}
	if _, err := ask.Pending(retryAfter); err != nil {
		return Result{}, err
	}
	c.inTurn, c.turn = ask != nil, ask.Turn()

	view, err := c.run(ctx)
	switch {
	case err == nil:
		ask.Served(c.began && c.turn != nil)
	case errors.Is(err, errs.ErrHeld) && r.takesOver():
		// Only a reconcile can find that the holder has gone, so it comes back as soon as it may.
		err = ask.Refused(ctx, r.ID(), view, err, 0)
	case errors.Is(err, errs.ErrHeld):
		err = ask.Refused(ctx, r.ID(), view, err, retryAfter(err))
	}
	return Result{View: view, Began: c.began}, err
}

func (r Request) takesOver() bool { return r.Gone != nil || r.Object != nil }

// A claimer is the state of one Request.
type claimer struct {
	Request
	hold   record.Hold
	inTurn bool            // it overtakes nobody
	turn   *acquire.Tenure // what has been kept for it, if anything

	objectChecked bool

	// These describe its last write.
	began   bool
	evicted *record.Holding
}

func (c *claimer) run(ctx context.Context) (txn.View, error) {
	view := c.Lease.Recall()
	if c.turn != nil {
		view = c.turn.Last().Hint()
	}
	for {
		res, err := c.Lease.Run(ctx, txn.Brief(), view, func(v txn.View, _ txn.Facts) (*record.Write, error) {
			c.evicted = nil
			return c.decide(ctx, v)
		})
		view = res.View
		switch {
		case errors.Is(err, txn.ErrAltered) && c.began:
			_, _ = end(ctx, c.Request.Request) // If this fails too, what was stored expires.
			return view.Stale(), err
		case err != nil:
			return view, err
		case c.evicted == nil:
			c.Observer.TookOver(ctx, view.Record, c.Identity, res.Displaced)
			return view, nil
		}
		c.Observer.Evicted(view.Record, c.Identity, *c.evicted)
	}
}

func (c *claimer) decide(ctx context.Context, v txn.View) (*record.Write, error) {
	own, mine := v.Find(c.hold)
	switch {
	case v.Terminating && c.ExtendOnly:
		return nil, fmt.Errorf("%w by %q: the Lease is being deleted", errs.ErrNotHeld, c.Identity)
	case v.Terminating:
	case mine && v.UntilLapsed(own) > 0 && c.Object.differsFrom(own):
		return c.succeedNamesake(ctx, v, own)
	case mine && v.UntilLapsed(own) > 0:
		return c.renew(v, own)
	case c.ExtendOnly && mine && UntilOverdue(own, v.Now, c.MaxHold) <= 0:
		return nil, fmt.Errorf("%w by %q: its Claim has lapsed, and was %w",
			errs.ErrNotHeld, c.Identity, errs.ErrOverdue)
	case c.ExtendOnly:
		return nil, fmt.Errorf("%w by %q", errs.ErrNotHeld, c.Identity)
	case mine:
		v.Reading = v.Ending(own)
	}
	step, err := c.admit(ctx, v)
	c.began = step.Action == queue.Take
	if err == nil && step.Write == nil {
		err = c.Refuse(v.Key, step.Blocker)
	}
	if err == nil {
		err = c.checkObject(ctx)
	}
	if err != nil {
		return nil, err
	}
	return step.Write, nil
}

// checkObject makes sure, once for each call, that the caller's object is still there.
func (c *claimer) checkObject(ctx context.Context) error {
	if c.objectChecked {
		return nil
	}
	err := c.Object.checkCurrent(ctx)
	c.objectChecked = err == nil
	return err
}

// succeedNamesake decides about a live Claim that has the holder's name, but was made for another object. If that
// one is gone, its Claim ends and hands down nothing.
func (c *claimer) succeedNamesake(ctx context.Context, v txn.View, old record.Holding) (*record.Write, error) {
	if v.Source == txn.Remembered {
		return nil, nil // Read the Lease before any object.
	}
	if err := c.checkObject(ctx); err != nil {
		return nil, err
	}
	gone, err := c.Object.gone(ctx, old)
	switch {
	case err != nil:
		return nil, err
	case !gone:
		return c.renew(v, old)
	case c.ExtendOnly:
		return nil, fmt.Errorf("%w by %q: its Claim was made for an object that is gone", errs.ErrNotHeld, c.Identity)
	}
	c.inTurn, c.evicted = true, &old
	return v.Evict(old, v.Now), nil
}

// admit decides whether a new Claim may begin.
func (c *claimer) admit(ctx context.Context, v txn.View) (queue.Step, error) {
	if c.turn != nil {
		if kept, ok := v.Find(c.turn.Hold()); ok {
			return queue.TakeTurn(v.Ending(kept), c.hold)
		}
	}
	first, othersWait := c.Lines.FirstWaiter(v.Key)
	if v.UntilAdmitted(c.hold.Limit) <= 0 {
		if c.inTurn && othersWait {
			return queue.Step{Blocker: first}, nil
		}
		return queue.Try(v.Reading, c.hold, c.inTurn)
	}

	r, gone, err := c.withoutGone(ctx, v)
	if err != nil {
		return queue.Step{}, err
	}
	r.Now = c.Lease.Store.Now() // The caller's function may have taken a while.
	if len(gone) > 0 && (othersWait || len(v.Queue().Entries) > 0) {
		// The room that this makes is for the first in line.
		c.inTurn, c.evicted = true, &gone[0]
		return queue.Step{Write: r.Abandoning(r.Evict(gone[0], r.Now), gone[0])}, nil
	}
	step, err := queue.TakeTurn(r, c.hold)
	if step.Action == queue.Take {
		step.Write.Displaced = append(gone, step.Write.Displaced...)
	}
	return step, err
}

// withoutGone asks about one live Claim at a time, until there is room. It returns those whose holders are gone,
// and the Lease with them counted as ended.
func (c *claimer) withoutGone(ctx context.Context, v txn.View) (r record.Reading, gone []record.Holding, _ error) {
	r = v.Reading
	if !c.takesOver() || v.Source == txn.Remembered || v.Terminating {
		return r, nil, nil
	}
	for _, h := range v.Holdings {
		named := h.Kind == record.Claim || h.Kind == record.Foreign && !v.Shared() && !v.IsName()
		if !named || r.UntilExpired(h) <= 0 {
			continue
		}
		isGone, err := c.Object.gone(ctx, h)
		if err == nil && !isGone && c.Gone != nil {
			isGone, err = c.Gone(ctx, v, h)
		}
		if err != nil {
			return r, nil, fmt.Errorf("check whether %q is gone: %w", h.Holder, err)
		}
		if isGone {
			r, gone = r.Ending(h), append(gone, h)
		}
		if r.UntilAdmitted(c.hold.Limit) <= 0 {
			break
		}
	}
	return r, gone, nil
}

// renew decides about the holder's own live Claim.
func (c *claimer) renew(v txn.View, own record.Holding) (*record.Write, error) {
	hold, left := c.hold, v.UntilLapsed(own)
	switch {
	case own.Limit != record.Exclusive && hold.Limit == record.Exclusive:
		return nil, errs.Invalid(
			fmt.Sprintf("%q has a share of this key: pass WithLimit to renew it, or unclaim it first", hold.Holder))
	case UntilOverdue(own, v.Now, c.MaxHold) <= 0:
		return nil, fmt.Errorf("%w: %q has had it for more than %v, and should unclaim it",
			errs.ErrOverdue, hold.Holder, c.MaxHold)
	}
	longEnough := c.RenewBelow > 0 && left > c.RenewBelow && (hold.TTL < record.MaxTTL || left == record.Forever)
	sameLimit := own.Limit == record.Exclusive || own.Limit == max(hold.Limit, own.Slot+1)
	if longEnough && sameLimit && !v.Now.Disputed && v.Complete(hold) {
		return nil, nil
	}
	if v.Spec.LeaseDurationSeconds != nil {
		hold.TTL = max(hold.TTL, left)
	}
	return v.Renew(own, hold, v.Now)
}

// UntilOverdue returns how much of WithMaxHold a holding has left.
func UntilOverdue(h record.Holding, now record.Now, maxHold time.Duration) time.Duration {
	if maxHold == 0 || h.Acquired.IsZero() {
		return record.Forever
	}
	return h.Acquired.Add(maxHold).Sub(now.Stamp)
}
